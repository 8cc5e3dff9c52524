#pragma once

#include <concepts>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "tensord/checkpoint.h"
#include "tensord/error.h"
#include "tensord/options.h"

namespace tensord {

class Link;

/// A version that the daemon has open, or has tensors of.
struct LoadedFile {
  std::string path;
  std::string version;
  std::string format;
  std::vector<std::string> aliases;
  std::uint64_t size = 0;
  std::uint64_t tensors = 0;
  std::uint64_t resident_bytes = 0;  ///< In the page cache.
  std::uint64_t decoded_bytes = 0;   ///< In shared memory.
  std::uint64_t clients = 0;
  std::string hub_id{};             ///< Such as "org/name", if it is in a Hugging Face cache.
  bool outdated = false;            ///< Its name leads to another version now, or to none.
  std::vector<std::string> pins{};  ///< The dtypes that it is pinned in, or "stored".
};

/// A version that a client has open, or has tensors of.
struct Holding {
  std::string path;  ///< Empty for what it has shared by content.
  std::string version;
  bool outdated = false;
  std::vector<std::string> dtypes;
  std::uint64_t bytes = 0;
};

struct ClientInfo {
  std::string name;
  std::string transport;
  std::int64_t pid = 0;  ///< 0 if the daemon cannot see it.
  std::uint64_t connections = 0;
  std::uint64_t requests = 0;
  std::uint64_t served_bytes = 0;
  std::uint64_t held_bytes = 0;
  std::string command{};  ///< Empty if the daemon cannot see it.
  std::vector<Holding> holdings{};
};

struct Statistic {
  std::string name;
  std::uint64_t value = 0;
};

/// A connection to a daemon. Thread-safe, and cheap to copy. It reconnects by itself.
///
/// A client, and its checkpoints, go on working in a forked child, except over gRPC: once a process
/// has used gRPC, gRPC calls in its children throw.
class TENSORD_API Client {
 public:
  /// Throws if no daemon answers, naming what it tried.
  static Client connect(const ConnectOptions& options = {}, const CallOptions& call = {});
  static Client connect(const std::convertible_to<std::string> auto& endpoint) {
    return connect(ConnectOptions{.endpoint = endpoint});
  }

  /// The options, with what the environment supplied.
  const ConnectOptions& options() const;

  /// `checkpoint` is a file, a shard index or a model folder under a root, an alias, or a Hugging
  /// Face id. Here and below, a relative path is looked for in the working folder first.
  Checkpoint open(const std::string& checkpoint, const OpenOptions& options = {}) const;

  /// Tensors equal to these, in shared memory. Equal bytes are stored once, whoever brings them and
  /// whichever checkpoint has them too. Over gRPC it throws.
  std::vector<Tensor> share(std::span<const Tensor> tensors,
                            const BatchOptions& options = {}) const;

  /// The checkpoints under the roots, which are not opened, and the aliases.
  std::vector<std::string> checkpoints(const CallOptions& call = {}) const;
  std::vector<LoadedFile> files(const CallOptions& call = {}) const;
  std::vector<Statistic> stats(const CallOptions& call = {}) const;

  // The rest need the daemon's own user, root, or the admin token.

  /// Keeps a checkpoint open while nobody uses it, and gives it another name if `alias` is set.
  Checkpoint load(const std::string& checkpoint, const std::string& alias = "",
                  const CallOptions& call = {}) const;
  /// Undoes load, and evicts the checkpoint. Returns the bytes freed.
  std::uint64_t unload(const std::string& checkpoint, const CallOptions& call = {}) const;
  /// Frees what no worker holds, of one checkpoint or of all. Returns the bytes freed.
  std::uint64_t evict(const std::string& checkpoint = "", const CallOptions& call = {}) const;
  /// Builds a checkpoint's tensors, and keeps them for whatever version its name has. Returns their
  /// size.
  std::uint64_t pin(const std::string& checkpoint, std::optional<DType> dtype = {},
                    const CallOptions& call = {}) const;
  /// Undoes its pins in every dtype.
  void unpin(const std::string& checkpoint, const CallOptions& call = {}) const;
  /// Has the daemon read its config again, and returns warnings. If it throws, nothing has changed.
  std::vector<std::string> reload(const CallOptions& call = {}) const;
  std::vector<ClientInfo> clients(const CallOptions& call = {}) const;

 private:
  explicit Client(std::shared_ptr<Link> link) : link_(std::move(link)) {}

  std::shared_ptr<Link> link_;
};

}  // namespace tensord
