// Slicing as Python defines it, one index at a time, to compare the store with.
#pragma once

#include <random>
#include <string>

#include "tensord/dtype.h"
#include "tensord/slice.h"

namespace tensord::test {

struct Picked {
  Shape shape;
  /// The row-major position in the source of each element of the result.
  std::vector<std::int64_t> positions;

  std::string take(const std::string& source, std::size_t element_bytes) const;
};

Picked pick(const Shape& shape, const Slice& slice);

/// Takes the given indices of each dimension.
Picked pick_indices(const Shape& shape, const std::vector<std::vector<std::int64_t>>& indices);

/// A slice that is valid for `shape`.
Slice random_slice(std::mt19937& random, const Shape& shape);

}  // namespace tensord::test
