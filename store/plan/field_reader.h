#pragma once

#include "store/format/quantised/encoding.h"
#include "store/plan/fill.h"
#include "store/tensor/scale.h"

namespace tensord {

/// Consecutive rows and columns of a matrix. It is never empty.
struct Tile {
  std::int64_t row = 0;
  std::int64_t rows = 0;
  std::int64_t column = 0;
  std::int64_t columns = 0;

  bool operator==(const Tile&) const = default;
};

/// The stored elements that hold a tile of the field's numbers.
Box stored_box(const Field& field, const Tile& tile);

/// Reads tiles of a field.
class FieldReader {
 public:
  FieldReader(const Field& field, const ReadBox& read);

  /// Reads the tile as it is stored, for row().
  void load(const Tile& tile);
  /// Counted from the tile's first.
  RowCodes row(std::int64_t number) const;

  /// The tile's numbers, row by row. They last until the next read, and the caller may change them.
  std::span<float> read(const Tile& tile);

 private:
  const Field& field_;
  const ReadBox& read_;
  /// What each pattern of bits stands for.
  std::vector<float> levels_;
  /// Of the tile that was loaded last.
  RowCodes first_row_;
  std::int64_t top_ = 0;
  std::uint64_t row_bytes_ = 0;
  std::vector<std::uint32_t> words_;
  std::vector<float> numbers_;
};

}  // namespace tensord
