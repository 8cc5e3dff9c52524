// The list of calls, and the other constants that the daemon and its clients must agree on.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "store/os/frame.h"

namespace tensord {

/// The calls of tensord.v1.Tensord. Local frames carry these numbers, so new ones go last.
enum class Method : std::uint8_t {
  // clang-format off
  get, fetch, open, list_tensors, get_metadata, warm, verify, list_checkpoints, list_files,
  get_stats, ping, load, unload, evict, list_clients, digest, share, pin, unpin, reload,
  // clang-format on
};

inline constexpr auto kMethodNames = std::to_array<std::string_view>(
    {"Get",    "Fetch",           "Open",        "ListTensors", "GetMetadata", "Warm",
     "Verify", "ListCheckpoints", "ListFiles",   "GetStats",    "Ping",        "Load",
     "Unload", "Evict",           "ListClients", "Digest",      "Share",       "Pin",
     "Unpin",  "Reload"});

inline std::string_view to_string(Method method) {
  return kMethodNames.at(static_cast<std::size_t>(method));
}

inline std::string grpc_path(Method method) {
  return "/tensord.v1.Tensord/" + std::string(to_string(method));
}

inline constexpr std::size_t kMaxRequestBytes = kMaxFrameBytes;

/// The gRPC trailer that carries an ErrorCode's name.
inline constexpr const char* kErrorTrailer = "tensord-error";

/// The key of the field `bytes data = 15`. The daemon puts that field first in a gRPC message, so
/// that both sides can leave the tensor's bytes where they are.
inline constexpr std::uint8_t kDataTag = 15 << 3 | 2;

}  // namespace tensord
