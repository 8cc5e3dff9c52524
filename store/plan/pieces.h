#pragma once

#include <cstdint>
#include <vector>

#include "store/plan/plan.h"

namespace tensord {

/// Cuts parts, whose offsets ascend, where their destination crosses a multiple of `grain` bytes.
/// A block that straddles such a line goes with the piece after it.
class Pieces {
 public:
  Pieces(Parts parts, std::uint64_t grain) : parts_(parts), grain_(grain) {}

  /// The parts of the next piece, or none at the end.
  std::vector<Part> next();

 private:
  Parts parts_;
  std::uint64_t grain_;
  std::int64_t taken_ = 0;  ///< Of parts_[0].
};

/// The offset just past the last of `parts`.
std::uint64_t end_offset(Parts parts);

}  // namespace tensord
