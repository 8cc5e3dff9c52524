#pragma once

#include <cstdint>
#include <vector>

#include "store/plan/plan.h"

namespace tensord {

/// About the most that fill() takes for itself while it writes a piece of this size.
std::uint64_t scratch_bytes(Parts piece);

/// Cuts parts, whose offsets ascend, where their destination crosses a multiple of `bytes`.
/// A block that straddles such a line goes with the piece after it.
class Pieces {
 public:
  Pieces(Parts parts, std::uint64_t bytes) : parts_(parts), bytes_(bytes) {}

  /// The parts of the next piece, or none at the end.
  std::vector<Part> next();

  bool is_done() const { return parts_.empty(); }

 private:
  Parts parts_;
  std::uint64_t bytes_;
  std::int64_t taken_ = 0;  ///< Of parts_[0].
};

/// All the pieces at once.
std::vector<std::vector<Part>> cut_into_pieces(Parts parts, std::uint64_t bytes);

/// The offset just past the last of `parts`.
std::uint64_t end_offset(Parts parts);

}  // namespace tensord
