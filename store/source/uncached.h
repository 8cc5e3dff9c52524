// Reads that leave nothing in the page cache.
#pragma once

#include "store/source/mapped_file.h"

namespace tensord {

/// What a file lies on, as far as that decides how to read it.
enum class StorageKind {
  /// It answers at once where the last read ended. It may be a single head.
  near,
  /// Every request takes a round trip, so many must be in flight.
  distant,
  /// An object-store mount. Each `open` starts a download, which a request out of order restarts.
  downloads,
};

/// Times a few tiny reads from `offset`, because a mount's type does not tell.
StorageKind probe_storage(const MappedFile& file, std::uint64_t offset);

/// Reads from `offset` to the end of `out` or of the file. Both start and end on page boundaries.
void read_uncached(const MappedFile& file, StorageKind kind, std::uint64_t offset,
                   std::span<std::byte> out);

}  // namespace tensord
