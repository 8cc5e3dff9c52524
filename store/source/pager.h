#pragma once

#include <atomic>
#include <cstdint>
#include <optional>

#include "store/plan/fill.h"
#include "store/source/mapped_file.h"

namespace tensord {

/// Moves a file's bytes from the disk to the page cache, in the order and the sizes that disks
/// like, and into and out of this process's page tables. Thread-safe.
///
/// All of it is advice: where a read fails here, the real read fails too, and is dealt with.
class Pager {
 public:
  /// The file's index must have been read.
  explicit Pager(const MappedFile& file);

  /// Waits until `extent` is mapped.
  void map(Extent extent, const Poll& poll);
  void unmap(Extent extent);

  /// Brings `extent` into the page cache, and leaves it unmapped. `room` is how much more memory
  /// may be filled so, and is measured on first need.
  void read_in(Extent extent, std::optional<std::int64_t>& room, const Poll& poll);

  /// Hears of a read for a worker that asks for one tensor at a time. Once such reads have made
  /// the disk seek often, it reads in the whole block of the file around each.
  void read_around(Extent extent, const Poll& poll);

 private:
  bool is_resident(Extent extent) const;
  void restart_read_ahead(Extent extent);

  const MappedFile& file_;
  std::atomic<bool> has_restarted_ = false;
  /// The one huge page that unmap left, or an offset past the file.
  std::atomic<std::uint64_t> kept_;
  /// Where read_around's last extent ended, and how many have needed a seek.
  std::atomic<std::uint64_t> head_ = 0;
  std::atomic<std::uint64_t> seeks_ = 0;
};

}  // namespace tensord
