#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "proto/method.h"
#include "store/base/bytes.h"
#include "store/base/wait.h"
#include "store/os/frame.h"
#include "tensord/options.h"

namespace tensord {

/// What comes with a reply's message. It lasts until the handler returns.
struct Payload {
  std::span<const Bytes> data{};
  std::span<const Fd> descriptors{};
};

using OnReply = std::function<void(std::string_view message, const Payload& payload)>;

/// What keeps one hold at the daemon.
class Lease {
 public:
  virtual ~Lease() = default;

  /// Whether the hold is known to be lost. It never waits.
  virtual bool has_ended() { return false; }
};

/// Carries serialised calls to the service. Thread-safe, within the process that made it.
///
/// A call runs `poll`, which may throw, at least every kPollInterval. It throws Disconnected if the
/// daemon cannot be reached, and the next call then connects afresh.
class Transport {
 public:
  virtual ~Transport() = default;

  virtual void call(Method method, const std::string& request, const Poll& poll,
                    const OnReply& on_reply) = 0;

  /// Makes an Open call that asks for a hold, and returns what keeps the hold.
  virtual std::unique_ptr<Lease> lease(const std::string& request, const Poll& poll,
                                       const OnReply& on_reply);

  /// Whether tensors come as descriptors, and not as bytes.
  virtual bool shares_memory() const { return true; }

  /// If set, to be run whenever the worker lets go of a segment.
  virtual std::function<void()> on_release() const { return nullptr; }
};

/// With no `socket`, it tries the default ones.
std::unique_ptr<Transport> make_local_transport(const std::string& socket);
std::unique_ptr<Transport> make_embedded_transport();
std::unique_ptr<Transport> make_grpc_transport(const std::string& address, bool uses_tls,
                                               const ConnectOptions& options);

}  // namespace tensord
