#include "store/plan/field_reader.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "store/tensor/scale.h"

namespace tensord {
namespace {

using enum Field::Packing;

std::byte* bytes_of(auto& vector) { return reinterpret_cast<std::byte*>(vector.data()); }

}  // namespace

Box stored_box(const Field& field, const Tile& tile) {
  const bool is_down = field.packing == down_columns;
  return {covering(tile.row, tile.rows, is_down ? field.density() : 1),
          covering(tile.column, tile.columns, is_down ? 1 : field.density())};
}

FieldReader::FieldReader(const Field& field, const ReadBox& read) : field_(field), read_(read) {
  if (field.packing == none || field.packing == down_columns) return;
  levels_.resize(std::size_t{1} << field.bits);
  std::iota(levels_.begin(), levels_.end(), static_cast<float>(-field.bias));
  std::ranges::copy(field.levels, levels_.begin());
  if (field.table) read(*field.table, whole_box(field.table->shape), DType::f32, bytes_of(levels_));
}

void FieldReader::make_room(std::size_t count) {
  constexpr std::size_t kLine = 64;
  storage_.resize(std::max(storage_.size(), count + kLine / sizeof(float)));
  numbers_ = {&storage_[-reinterpret_cast<std::uintptr_t>(storage_.data()) % kLine / sizeof(float)],
              count};
}

void FieldReader::read_words(const Box& box) {
  const DType dtype = field_.stored.dtype;
  words_.resize((byte_size(dtype, element_count(box)) + 3) / 4);
  read_(field_.stored, box, dtype, bytes_of(words_));
  if (const std::uint32_t addend = field_.addend; addend != 0) {
    for (std::uint32_t& word : words_) word += addend;
  }
  if (field_.packing == interleaved) put_nibbles_in_order(words_);
}

std::span<float> FieldReader::read(const Tile& tile) {
  const Box box = stored_box(field_, tile);
  const std::int64_t density = field_.density();
  const std::size_t count = tile.rows * tile.columns;
  if (field_.packing == none) {
    make_room(count);
    read_(field_.stored, box, DType::f32, bytes_of(numbers_));
    return numbers_;
  }
  read_words(box);
  if (field_.packing == down_columns) {
    make_room(count);
    for (std::int64_t i = 0, row = tile.row % density; i < tile.rows; ++i, ++row) {
      take_bits(&words_[row / density * tile.columns], tile.columns,
                static_cast<int>(row % density) * field_.bits, field_.bits,
                &numbers_[i * tile.columns]);
    }
    return numbers_;
  }
  const Bytes packed(bytes_of(words_), byte_size(field_.stored.dtype, element_count(box)));
  make_room(packed.size() * 8 / field_.bits);
  look_up(packed, levels_, field_.packing == high_first, numbers_.data());
  // The elements at a row's ends may hold numbers that are not wanted.
  if (const std::int64_t width = box[1].count * density; width != tile.columns) {
    for (std::int64_t i = 0; i < tile.rows; ++i) {
      std::memmove(&numbers_[i * tile.columns], &numbers_[i * width + tile.column % density],
                   tile.columns * sizeof(float));
    }
  }
  return {numbers_.data(), count};
}

}  // namespace tensord
