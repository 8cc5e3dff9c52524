#include "store/plan/field_reader.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "store/plan/fill_stored.h"
#include "store/tensor/scale.h"

namespace tensord {
namespace {

using enum Field::Packing;

/// Interleaves the nibbles of the word's two halves.
std::uint32_t in_order(std::uint32_t word) {
  const std::uint32_t bytes = (word ^ word >> 8) & 0x0000ff00;
  word ^= bytes | bytes << 8;
  const std::uint32_t nibbles = (word ^ word >> 4) & 0x00f000f0;
  return word ^ (nibbles | nibbles << 4);
}

template <std::size_t kEach>
void look_up(std::span<const std::byte> bytes, const float* table, float* out) {
  for (std::size_t i = 0; i < bytes.size(); ++i) {
    std::memcpy(out + kEach * i, table + kEach * std::to_integer<std::size_t>(bytes[i]),
                kEach * sizeof(float));
  }
}

std::byte* bytes_of(auto& vector) { return reinterpret_cast<std::byte*>(vector.data()); }

}  // namespace

Box stored_box(const Field& field, const Tile& tile) {
  const bool is_down = field.packing == down_columns;
  return {covering(tile.row, tile.rows, is_down ? field.density() : 1),
          covering(tile.column, tile.columns, is_down ? 1 : field.density())};
}

FieldReader::FieldReader(const Field& field, const FileOf& file_of)
    : field_(field), file_(file_of(field.stored)) {
  if (field.packing != none && field.packing != down_columns) tabulate(file_of);
}

void FieldReader::tabulate(const FileOf& file_of) {
  std::vector<float> levels(std::size_t{1} << field_.bits);
  std::iota(levels.begin(), levels.end(), static_cast<float>(-field_.bias));
  std::ranges::copy(field_.levels, levels.begin());
  if (const auto& table = field_.table) {
    fill_stored(*table, whole_box(table->shape), DType::f32, file_of(*table), bytes_of(levels));
  }
  by_byte_.reserve(256 * 8 / field_.bits);
  for (std::size_t byte = 0; byte < 256; ++byte) {
    for (int at = 0; at < 8; at += field_.bits) {
      const int shift = field_.packing == high_first ? 8 - field_.bits - at : at;
      by_byte_.push_back(levels[byte >> shift & (levels.size() - 1)]);
    }
  }
}

void FieldReader::read_words(const Box& box) {
  const DType dtype = field_.stored.dtype;
  words_.resize((byte_size(dtype, element_count(box)) + 3) / 4);
  fill_stored(field_.stored, box, dtype, file_, bytes_of(words_));
  if (const std::uint32_t addend = field_.addend; addend != 0) {
    for (std::uint32_t& word : words_) word += addend;
  }
  if (field_.packing == interleaved) {
    for (std::uint32_t& word : words_) word = in_order(word);
  }
}

void FieldReader::unpack(std::size_t bytes) {
  const std::span in(bytes_of(words_), bytes);
  numbers_.resize(bytes * 8 / field_.bits);
  if (field_.bits == 2) look_up<4>(in, by_byte_.data(), numbers_.data());
  if (field_.bits == 4) look_up<2>(in, by_byte_.data(), numbers_.data());
  if (field_.bits == 8) look_up<1>(in, by_byte_.data(), numbers_.data());
}

std::span<float> FieldReader::read(const Tile& tile) {
  const Box box = stored_box(field_, tile);
  const std::int64_t density = field_.density();
  const std::size_t count = tile.rows * tile.columns;
  if (field_.packing == none) {
    numbers_.resize(count);
    fill_stored(field_.stored, box, DType::f32, file_, bytes_of(numbers_));
    return numbers_;
  }
  read_words(box);
  if (field_.packing == down_columns) {
    numbers_.resize(count);
    for (std::int64_t i = 0, row = tile.row % density; i < tile.rows; ++i, ++row) {
      take_bits(&words_[row / density * tile.columns], tile.columns,
                static_cast<int>(row % density) * field_.bits, field_.bits,
                &numbers_[i * tile.columns]);
    }
    return numbers_;
  }
  unpack(byte_size(field_.stored.dtype, element_count(box)));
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
