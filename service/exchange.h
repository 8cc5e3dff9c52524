// What a front end gives the service: who is calling, and a way to answer.
#pragma once

#include <sys/types.h>

#include <string>
#include <vector>

#include "store/cache/stream.h"
#include "store/os/holds.h"

namespace tensord {

struct Caller {
  /// The process id, where the daemon can see one.
  HolderId id = 0;
  std::string_view transport;
  bool is_admin = false;
  /// Whether descriptors can be passed to it.
  bool shares_memory = false;
  /// Known only of a caller that shares memory.
  uid_t user = 0;
};

struct Reply {
  /// A serialised message, but for its `data` field.
  std::string message{};
  OwnedBytes data{};
  std::vector<Fd> descriptors{};
  /// A promise that nothing follows, which saves the front end a write. Without it, the reply to an
  /// Open asks a front end that cannot pass descriptors to keep them until the caller hangs up.
  bool is_last = false;
};

/// One call, from the front end's side. But for has_gone, only the call's thread uses it.
class Exchange {
 public:
  virtual ~Exchange() = default;

  /// The descriptor that came with the call, or null.
  virtual const Fd* file() const { return nullptr; }

  /// Throws if the caller has gone or given up.
  virtual void poll() = 0;

  /// Whether it has, for any thread to ask.
  virtual bool has_gone() const { return false; }

  /// Blocks while the caller is behind, and throws if it has gone.
  virtual void send(Reply reply) = 0;
};

}  // namespace tensord
