#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <optional>
#include <stop_token>
#include <string>
#include <vector>

#include "tensord/request.h"

namespace tensord {

/// An option left empty is taken from the environment variable named beside it.
struct ConnectOptions {
  /// "unix:FILE", "grpc://HOST:PORT", "grpcs://HOST:PORT" or "embedded:". TENSORD_ENDPOINT; without
  /// that, this user's own daemon, and then the system's.
  std::string endpoint{};
  /// How long to keep trying while no daemon answers, at first and after a restart. TENSORD_WAIT,
  /// in seconds; without that, five seconds for a daemon that was there, and else not at all.
  std::optional<std::chrono::milliseconds> wait{};
  std::string token_file{};  ///< TENSORD_TOKEN_FILE
  std::string tls_ca{};      ///< TENSORD_TLS_CA; without that, the system's authorities.
  std::string tls_cert{};    ///< TENSORD_TLS_CERT
  std::string tls_key{};     ///< TENSORD_TLS_KEY
};

/// Ways to end a call early. Each takes effect within about 20 ms, and stops the daemon's work too.
struct CallOptions {
  std::optional<std::chrono::steady_clock::time_point> deadline{};
  std::stop_token stop{};
  /// Runs now and then on the calling thread. Whatever it throws ends the call, and comes out.
  std::function<void()> on_wait{};
};

struct OpenOptions {
  /// What Checkpoint::version() gave, to this or another worker. By default, the current one.
  std::string version{};
  CallOptions call{};
  /// Which of a folder's weights: "fp16" for model.fp16.safetensors, as in transformers.
  std::string variant{};
};

/// Where tensors are wanted. On a GPU, they are in the daemon's memory only with `read_only`. Any
/// other is a private copy, which is made from the daemon's if that has one there.
struct Device {
  /// "cuda:N", where N is this process's own number for a GPU. Empty, or "cpu", for main memory.
  std::string name{};
  /// With `read_only`: share only what the daemon has there already.
  bool only_if_there = false;
  /// With `read_only`: is told the reason before a private copy is made after all. It may throw.
  std::function<void(const std::string& reason)> on_private{};
};

struct GetOptions {
  /// f32, f16 or bf16. By default, the stored dtype.
  std::optional<DType> dtype{};
  /// At most one of these two.
  Slice slice{};
  std::optional<Shard> shard{};
  /// Maps shared memory read-only instead of copy-on-write. It then stays shared when it is locked
  /// or pinned, and a write to it is a crash.
  bool read_only = false;
  /// By default, the version that the checkpoint was opened at.
  std::string version{};
  CallOptions call{};
  /// As in Request.
  bool scaled = true;
  Device device{};
};

/// An entry that is no dense numeric tensor, or that cannot be read.
struct Skipped {
  std::string name;
  std::string reason;
};

using SkippedCallback = std::function<void(const std::vector<Skipped>& skipped)>;

struct BatchOptions {
  /// As in GetOptions.
  bool read_only = false;
  CallOptions call{};
  /// Is called with the entries that match the filter but cannot be served, if there are any.
  /// Without it, a line on standard error names them.
  SkippedCallback on_skipped{};
  Device device{};
};

using ProgressCallback = std::function<void(std::uint64_t done_bytes, std::uint64_t total_bytes)>;

}  // namespace tensord
