// The vector kernels for weights whose scales are other tensors.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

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

/// Writes (code - zero) * scale for each of `count` codes. `out` may be `codes`.
void apply_scales(const float* codes, std::size_t count, const RowScales& row, float* out);

/// out[i] is the number in the `bits` bits of words[i] that start at bit `shift`.
void take_bits(const std::uint32_t* words, std::size_t count, int shift, int bits, float* out);

/// Writes the level that each code in `packed` stands for. There are 4, 16 or 256 `levels`, and so
/// 2, 4 or 8 bits in a code. Only codes of 4 bits can be `high_first`.
void look_up(std::span<const std::byte> packed, std::span<const float> levels, bool high_first,
             float* out);

/// For words whose nibbles have the numbers 0, 2, 4, 6, 1, 3, 5 and 7.
void put_nibbles_in_order(std::span<std::uint32_t> words);

}  // namespace tensord
