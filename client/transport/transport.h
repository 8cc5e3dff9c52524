// The three ways for a client to reach the service: a Unix socket, gRPC, or a service embedded in
// the client's own process.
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

/// The tensor bytes and the descriptors that come with a reply. They are valid until the handler
/// returns.
struct Payload {
  std::span<const Bytes> data{};
  std::span<const Fd> descriptors{};
};

using OnReply = std::function<void(std::string_view message, const Payload& payload)>;

/// The daemon keeps a version open for as long as this exists.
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

  /// Only a transport that shares memory passes `file` on.
  virtual void call(Method method, const std::string& request, const Fd* file, const Poll& poll,
                    const OnReply& on_reply) = 0;

  /// Makes an Open call that asks for a hold, and returns what keeps the hold.
  virtual std::unique_ptr<Lease> lease(const std::string& request, const Poll& poll,
                                       const OnReply& on_reply);

  /// Whether tensors come as descriptors, and not as bytes.
  virtual bool shares_memory() const { return true; }

  /// A function to run whenever the worker unmaps a segment, or null if the transport need not
  /// know.
  virtual std::function<void()> on_release() const { return nullptr; }
};

/// With no `socket`, it tries the default ones.
std::unique_ptr<Transport> make_local_transport(const std::string& socket);
std::unique_ptr<Transport> make_embedded_transport();
std::unique_ptr<Transport> make_grpc_transport(const std::string& address, bool uses_tls,
                                               const ConnectOptions& options);

}  // namespace tensord
