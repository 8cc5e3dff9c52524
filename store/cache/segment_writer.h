#pragma once

#include <atomic>

#include "store/os/depot.h"
#include "store/os/holds.h"
#include "store/source/snapshot.h"

namespace tensord {

/// The memory of a segment while it is written. Threads may write different pieces at once.
class SegmentWriter {
 public:
  explicit SegmentWriter(std::uint64_t size);

  /// Pieces must not share a huge page, but for a block that straddles into the later piece's.
  void write(Parts piece, const Target::Fill& fill);

  /// Seals the memory, with `label` if there is one, and gives it up.
  Fd finish(const std::optional<Label>& label = std::nullopt);

  /// Whether pieces are likely to be written in place, and not through a buffer.
  bool writes_in_place() const { return !mapping_.bytes().empty() && !refused_; }

  std::uint64_t huge_bytes() const { return huge_bytes_; }

 private:
  bool fault_in_huge(std::uint64_t page);
  bool make_huge(std::uint64_t page);

  Fd file_;
  Mapping mapping_;
  bool has_huge_faults_ = false;
  std::atomic<std::uint64_t> huge_bytes_ = 0;
  /// Set when the kernel will give no huge pages, so that asking again is wasted.
  std::atomic<bool> refused_ = false;
};

}  // namespace tensord
