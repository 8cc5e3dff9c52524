#include "store/plan/field_reader.h"

#include <algorithm>
#include <numeric>

namespace tensord {
namespace {

using enum Field::Packing;

std::byte* bytes_of(auto& vector) { return reinterpret_cast<std::byte*>(vector.data()); }

RowCodes::Kind kind_of(const Field& field) {
  if (field.packing == down_columns) return RowCodes::Kind::in_words;
  if (field.packing != none) return RowCodes::Kind::packed;
  return field.stored.dtype == DType::f8_e4m3 ? RowCodes::Kind::e4m3 : RowCodes::Kind::f32;
}

}  // namespace

Box stored_box(const Field& field, const Tile& tile) {
  const bool is_down = field.packing == down_columns;
  return {covering(tile.row, tile.rows, is_down ? field.density() : 1),
          covering(tile.column, tile.columns, is_down ? 1 : field.density())};
}

FieldReader::FieldReader(const Field& field, const ReadBox& read)
    : field_(field),
      read_(read),
      first_row_{.kind = kind_of(field),
                 .data = nullptr,
                 .bits = field.bits,
                 .high_first = field.packing == high_first} {
  if (first_row_.kind != RowCodes::Kind::packed) return;
  levels_.resize(std::size_t{1} << field.bits);
  std::iota(levels_.begin(), levels_.end(), static_cast<float>(-field.bias));
  std::ranges::copy(field.levels, levels_.begin());
  if (field.table) read(*field.table, whole_box(field.table->shape), DType::f32, bytes_of(levels_));
  first_row_.levels = levels_.data();
}

void FieldReader::load(const Tile& tile) {
  const Box box = stored_box(field_, tile);
  const DType dtype = first_row_.kind == RowCodes::Kind::f32 ? DType::f32 : field_.stored.dtype;
  row_bytes_ = byte_size(dtype, box[1].count);
  words_.resize((row_bytes_ * box[0].count + 3) / 4);
  read_(field_.stored, box, dtype, bytes_of(words_));
  if (const std::uint32_t addend = field_.addend; addend != 0) {
    for (std::uint32_t& word : words_) word += addend;
  }
  if (field_.packing == interleaved) put_nibbles_in_order(words_);
  first_row_.data = bytes_of(words_);
  // The elements at the tile's edges may hold numbers that are not wanted.
  if (field_.packing == down_columns) {
    top_ = tile.row % field_.density();
  } else {
    first_row_.skipped = tile.column % field_.density();
  }
}

RowCodes FieldReader::row(std::int64_t number) const {
  RowCodes codes = first_row_;
  if (field_.packing == down_columns) {
    const int bit = static_cast<int>(top_ + number) * field_.bits;
    codes.shift = bit % 32;
    number = bit / 32;
  }
  codes.data += number * row_bytes_;
  return codes;
}

std::span<float> FieldReader::read(const Tile& tile) {
  numbers_.resize(tile.rows * tile.columns);
  if (field_.packing == none) {
    read_(field_.stored, stored_box(field_, tile), DType::f32, bytes_of(numbers_));
    return numbers_;
  }
  load(tile);
  for (std::int64_t i = 0; i < tile.rows; ++i) {
    decode_row(row(i), tile.columns, kUnscaled, DType::f32,
               bytes_of(numbers_) + i * tile.columns * sizeof(float));
  }
  return numbers_;
}

}  // namespace tensord
