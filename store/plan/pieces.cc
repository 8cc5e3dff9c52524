#include "store/plan/pieces.h"

#include <algorithm>

namespace tensord {

std::uint64_t scratch_bytes(Parts piece) {
  std::uint64_t most = 0;
  for (const Part& part : piece) {
    const Entry& entry = *part.plan->entry;
    const bool is_plain = part.plan->formula() == nullptr && !entry.unpacker && !entry.affine &&
                          !entry.big_endian && entry.strides.empty() && part.plan->flat_start();
    // The elements as they are stored, and once more as f32.
    if (!is_plain) most = std::max(most, byte_size(entry.dtype, part.count) + 4 * part.count);
  }
  return most;
}

std::vector<Part> Pieces::next() {
  std::vector<Part> piece;
  std::uint64_t line = 0;
  for (; !parts_.empty(); parts_ = parts_.subspan(1), taken_ = 0) {
    const Part& part = parts_[0];
    if (part.count == 0) continue;
    const DTypeInfo& type = info(part.plan->dtype);
    const std::uint64_t offset = part.offset + byte_size(part.plan->dtype, taken_);
    if (piece.empty()) line = round_up(offset + type.block_bytes, bytes_);
    const std::int64_t fits =
        (line - std::min(line, offset)) / type.block_bytes * type.block_length;
    const std::int64_t count = std::min(fits, part.count - taken_);
    if (count > 0) piece.push_back({part.plan, part.first + taken_, count, offset});
    taken_ += count;
    if (taken_ < part.count) break;
  }
  return piece;
}

std::vector<std::vector<Part>> cut_into_pieces(Parts parts, std::uint64_t bytes) {
  std::vector<std::vector<Part>> all;
  for (Pieces pieces(parts, bytes); !pieces.is_done();) {
    if (all.emplace_back(pieces.next()).empty()) all.pop_back();
  }
  return all;
}

std::uint64_t end_offset(Parts parts) {
  if (parts.empty()) return 0;
  return parts.back().offset + byte_size(parts.back().plan->dtype, parts.back().count);
}

}  // namespace tensord
