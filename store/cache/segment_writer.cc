#include "store/cache/segment_writer.h"

#include <algorithm>

#include "store/plan/pieces.h"

namespace tensord {

void SegmentWriter::fill_buffer(Parts piece, const Target::Fill& fill, std::byte* buffer) {
  const std::uint64_t begin = piece[0].offset;
  for (std::size_t i = 1; i < piece.size(); ++i) {
    std::fill(buffer + (end_offset(piece.first(i)) - begin), buffer + (piece[i].offset - begin),
              std::byte{});
  }
  fill(buffer);
}

}  // namespace tensord
