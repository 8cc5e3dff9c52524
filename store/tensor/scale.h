// The vector kernels for weights whose scales are other tensors.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "tensord/dtype.h"

namespace tensord {

/// Consecutive codes of a row, as they are stored.
struct RowCodes {
  enum class Kind : std::uint8_t {
    f32,
    e4m3,
    /// Each byte has codes of 2, 4 or 8 `bits`, which stand for `levels`.
    packed,
    /// Each 32-bit word has one code, in the `bits` bits from `shift`.
    in_words,
  };

  Kind kind;
  const std::byte* data;
  /// How many codes in `data` come before the first.
  std::size_t skipped = 0;
  int bits = 0;
  int shift = 0;
  const float* levels = nullptr;
  /// Only codes of 4 bits can be.
  bool high_first = false;
};

/// The scales and zeros of consecutive blocks of a row.
struct RowScales {
  const float* scales;
  /// Null if they are all zero.
  const float* zeros;
  std::size_t block;
  /// How many elements of the first block come before the first value.
  std::size_t skipped;
};

inline constexpr float kUnitScale = 1;
inline constexpr RowScales kUnscaled{&kUnitScale, nullptr, SIZE_MAX, 0};

/// Writes (code - zero) * scale for each of `count` codes, as f32, f16 or bf16. `count` is not 0.
void decode_row(const RowCodes& codes, std::size_t count, const RowScales& scales, DType dtype,
                std::byte* out);

void divide(std::span<float> values, float divisor);

/// For words whose nibbles have the numbers 0, 2, 4, 6, 1, 3, 5 and 7.
void put_nibbles_in_order(std::span<std::uint32_t> words);

}  // namespace tensord
