// A codebook is a list of short rows of small integers, which a block names by number.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace tensord {

/// Makes rows with one signed byte for each element, the first lowest. Each of `packed` divides its
/// 16 bits evenly among a row's elements, which are positions in `levels`.
template <typename Row, std::size_t kRows>
constexpr std::array<Row, kRows> codebook(const std::array<std::int8_t, 8>& levels,
                                          const std::array<std::uint16_t, kRows>& packed) {
  constexpr std::size_t kBits = 16 / sizeof(Row);
  std::array<Row, kRows> rows{};
  for (std::size_t r = 0; r < kRows; ++r) {
    for (std::size_t i = 0; i < sizeof(Row); ++i) {
      const auto level =
          static_cast<std::uint8_t>(levels[packed[r] >> (i * kBits) & ((1U << kBits) - 1)]);
      rows[r] |= Row{level} << (8 * i);
    }
  }
  return rows;
}

}  // namespace tensord
