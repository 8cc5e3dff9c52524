#pragma once

#include "store/format/quantised/encoding.h"

namespace tensord {

/// Collects the stored tensors of one weight, and checks that their shapes fit together, so that
/// decoding can trust them. What does not fit throws, with a clause that says why.
class WeightBuilder {
 public:
  /// For `weight`, whose first part is its codes.
  WeightBuilder(const Index& index, Weight& weight) : index_(index), weight_(weight) {}

  const Entry& codes() const { return index_[weight_.parts[0]]; }

  /// Both make the tensor a part of the weight. One gives null if it is missing, and one throws.
  const Entry* find(const std::string& name);
  const Entry& take(const std::string& name);

  /// `entry` as a matrix of that many numbers.
  static Field plain(const Entry& entry, std::int64_t rows, std::int64_t columns);
  static Field packed(const Entry& entry, std::int64_t rows, std::int64_t columns,
                      Field::Packing packing, std::int64_t bits);

  /// Sets the scales and the size of a block, for a weight of `shape`. One number may scale it all.
  /// Otherwise `scales` has a grid for each layer, of blocks of one of the sizes given if any fits.
  void set_scales(const Entry& scales, const Shape& shape, std::span<const std::int64_t> rows,
                  std::span<const std::int64_t> columns);

  /// With `is_transposed`, the weight is `shape` with its last two dimensions swapped.
  void finish(const Shape& matrix, Shape shape, bool is_transposed = false);

  Encoding encoding;

 private:
  const Index& index_;
  Weight& weight_;
};

/// All but the last dimension as one, and the last.
Shape as_matrix(const Shape& shape);

[[noreturn]] void refuse_shape(const Entry& entry);

}  // namespace tensord
