// The vector kernels for weights whose scales are other tensors.
#pragma once

#include <cstddef>
#include <cstdint>

namespace tensord {

/// The scales and zeros of consecutive blocks of a row.
struct RowScales {
  const float* scales;
  /// Null if they are all zero.
  const float* zeros;
  std::size_t block;
  /// How many elements of the first block come before the first value.
  std::size_t skipped;
};

/// Turns each of `count` codes into (code - zero) * scale.
void apply_scales(float* codes, std::size_t count, const RowScales& row);

/// out[i] is the number in the `bits` bits of words[i] that start at bit `shift`.
void take_bits(const std::uint32_t* words, std::size_t count, int shift, int bits, float* out);

}  // namespace tensord
