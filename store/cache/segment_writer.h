#pragma once

#include "store/cache/segment.h"

namespace tensord {

/// The memory of a segment while it is written. Threads may write different pieces at once.
class SegmentWriter {
 public:
  virtual ~SegmentWriter() = default;

  /// Pieces must not share a huge page, but for a block that straddles into the later piece's.
  virtual void write(Parts piece, const Target::Fill& fill) = 0;

  /// Whether a piece of this size is likely to pass through a buffer of its own.
  virtual bool needs_buffer(std::uint64_t bytes) const = 0;

  /// Gives the memory up. With a `depot`, it is labelled with `description` and deposited there.
  virtual Backing finish(Depot* depot, Description description) = 0;

 protected:
  /// Fills a buffer that has had other uses, of which the gaps between results must show nothing.
  static void fill_buffer(Parts piece, const Target::Fill& fill, std::byte* buffer);
};

}  // namespace tensord
