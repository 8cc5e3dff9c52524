#pragma once

#include <functional>
#include <memory>

#include "store/cache/cache.h"

namespace tensord {

/// Bytes that stay as they are for as long as `owner` is kept.
struct OwnedBytes {
  Bytes bytes{};
  std::shared_ptr<const void> owner{};
};

/// The most bytes in a buffer, give or take a block.
inline constexpr std::uint64_t kMessageBytes = 1 << 20;

using Emit = std::function<void(OwnedBytes)>;

/// Emits the bytes of `parts`, one part after another, in buffers of whole blocks. It adds nothing
/// to the cache, but points into it where the bytes are already there.
void stream(const Snapshot& snapshot, Cache& cache, std::vector<Part> parts, Use use,
            const Poll& poll, const Emit& emit);

}  // namespace tensord
