#pragma once

#include "store/format/quantised/encoding.h"
#include "store/plan/fill.h"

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

/// Unpacks tiles of a field to f32.
class FieldReader {
 public:
  FieldReader(const Field& field, const ReadBox& read);

  /// The tile's numbers, row by row. They last until the next read, and the caller may change them.
  std::span<float> read(const Tile& tile);

 private:
  void make_room(std::size_t count);
  void read_words(const Box& box);

  const Field& field_;
  const ReadBox& read_;
  /// What each pattern of bits stands for.
  std::vector<float> levels_;
  std::vector<std::uint32_t> words_;
  std::vector<float> storage_;
  /// In `storage_`, from the start of a cache line, so that no vector straddles two.
  std::span<float> numbers_;
};

}  // namespace tensord
