// How a quantised weight follows from stored tensors. Every scheme comes down to one rule over a
// matrix: value = (code - zero) * scale, with one zero and one scale for each block of codes.
#pragma once

#include "store/format/index.h"

namespace tensord {

/// How many blocks `size` numbers fill. The last may be short.
inline std::int64_t blocks_in(std::int64_t size, std::int64_t block) {
  return (size - 1) / block + 1;
}

/// The blocks that have the `count` numbers from `first`.
inline Run covering(std::int64_t first, std::int64_t count, std::int64_t block) {
  return {first / block, 1, blocks_in(first + count, block) - first / block};
}

/// A matrix of numbers in one stored tensor.
struct Field {
  enum class Packing : std::uint8_t {
    /// Each element of `stored` is one number.
    none,
    /// Along a row, from the low bits of each byte.
    low_first,
    high_first,
    /// Along a row, with numbers 0, 2, 4, 6, 1, 3, 5 and 7 in the nibbles of each 32-bit word.
    interleaved,
    /// Down a column, from the low bits of each 32-bit word.
    down_columns,
  };

  /// With two dimensions.
  Entry stored{};
  Packing packing = Packing::none;
  /// 2, 4 or 8, if it is packed.
  int bits = 0;
  /// Is added to each 32-bit word before that is unpacked.
  std::uint32_t addend = 0;
  /// What each pattern of bits stands for, if it is packed along a row: these, or else the numbers
  /// in `table`, or else its own value less `bias`.
  std::span<const float> levels{};
  std::optional<Entry> table{};
  int bias = 0;

  /// How many numbers one element of `stored` holds.
  std::int64_t density() const { return bits == 0 ? 1 : info(stored.dtype).block_bytes * 8 / bits; }
};

struct Encoding {
  /// Scales that are quantised too: scale = stored * outer + offset.
  struct Nesting {
    Field outer;
    std::int64_t block;
    float offset;
  };

  Field codes{};
  Field scales{};
  std::optional<Field> zeros{};
  /// The rows of one layer, such as an expert. Its blocks start afresh, and the last may be short.
  std::int64_t layer_rows = 0;
  std::int64_t block_rows = 0;
  std::int64_t block_columns = 0;
  /// In place of the order of rows or of columns, the block that each is in. They have one row.
  std::optional<Field> block_of_row{};
  std::optional<Field> block_of_column{};
  /// One number, by which every scale is divided.
  std::optional<Field> divisor{};
  std::optional<Nesting> nesting{};
  /// All that the above follows from, but for the stored tensors' shapes. `note` has the bytes of
  /// a small tensor that describes the weight, if the scheme has one.
  std::shared_ptr<const QuantisationSettings> settings{};
  std::string note{};
};

}  // namespace tensord
