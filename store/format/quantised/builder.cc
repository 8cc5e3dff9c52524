#include "store/format/quantised/builder.h"

#include <algorithm>
#include <bit>

#include "store/base/fail.h"
#include "store/base/text.h"
#include "store/tensor/convert.h"

namespace tensord {
namespace {

/// The size of the blocks of which `size` has `count`, or 0. Where the last block is short, the
/// shapes fit several sizes, so one that is not `named` must at least be a likely one.
std::int64_t block_size(std::int64_t size, std::int64_t count,
                        std::span<const std::int64_t> named) {
  if (count == 1) return size;
  if (count == size) return 1;
  std::int64_t found = 0;
  for (const std::int64_t block : named) {
    if (blocks_in(size, block) != count) continue;
    if (found != 0) return 0;
    found = block;
  }
  const bool is_likely = size % count == 0 && std::has_single_bit<std::uint64_t>(size / count);
  return found == 0 && is_likely ? size / count : found;
}

Entry reshaped(const Entry& entry, const Shape& shape) {
  if (element_count(entry.shape) != element_count(shape) || element_count(shape) == 0) {
    refuse_shape(entry);
  }
  if (!can_convert(entry.dtype, DType::f32) || info(entry.dtype).block_length > 1) {
    fail(ErrorCode::unsupported, "{} is {}", quote(entry.name), to_string(entry.dtype));
  }
  if (entry.assembly)
    fail(ErrorCode::unsupported, "{} is in several ranks' pieces", quote(entry.name));
  if (entry.shape != shape && (!entry.strides.empty() || entry.unpacker)) {
    fail(ErrorCode::unsupported, "{} is strided or compressed", quote(entry.name));
  }
  Entry matrix = entry;
  matrix.shape = shape;
  return matrix;
}

}  // namespace

Shape as_matrix(const Shape& shape) {
  return {element_count(Shape(shape.begin(), shape.end() - 1)), shape.back()};
}

void refuse_shape(const Entry& entry) {
  fail(ErrorCode::bad_checkpoint, "{} is {} {}, which does not fit its other tensors",
       quote(entry.name), to_string(entry.dtype), shape_text(entry.shape));
}

const Entry* WeightBuilder::find(const std::string& name) {
  const auto number = index_.find(name);
  if (!number) return nullptr;
  weight_.parts.push_back(*number);
  return &index_[*number];
}

const Entry& WeightBuilder::take(const std::string& name) {
  if (const Entry* entry = find(name)) return *entry;
  fail(ErrorCode::bad_checkpoint, "{} is missing. Is it in another shard? Then open the folder",
       quote(name));
}

Field WeightBuilder::plain(const Entry& entry, std::int64_t rows, std::int64_t columns) {
  return {reshaped(entry, {rows, columns})};
}

Field WeightBuilder::packed(const Entry& entry, std::int64_t rows, std::int64_t columns,
                            Field::Packing packing, std::int64_t bits) {
  using enum Field::Packing;
  if (bits != 2 && bits != 4 && bits != 8) {
    fail(ErrorCode::unsupported, "it has codes of {} bits, and tensord decodes 2, 4 and 8", bits);
  }
  const bool needs_words = packing == interleaved || packing == down_columns;
  if (needs_words && info(entry.dtype).block_bytes != 4) refuse_shape(entry);
  Field field{entry, packing, static_cast<int>(bits)};
  std::int64_t& along = packing == down_columns ? rows : columns;
  along = blocks_in(along, field.density());
  // Its size alone would pass a matrix that is packed the other way.
  if (rows > 1 && columns > 1 && entry.shape.size() == 2 && entry.shape[0] != rows) {
    refuse_shape(entry);
  }
  field.stored = reshaped(entry, {rows, columns});
  return field;
}

void WeightBuilder::set_scales(const Entry& scales, const Shape& shape,
                               std::span<const std::int64_t> rows,
                               std::span<const std::int64_t> columns) {
  const bool is_single = element_count(scales.shape) == 1;
  const Shape layers = is_single ? as_matrix(shape) : shape;
  Shape grid = is_single ? Shape{1, 1} : scales.shape;
  if (grid.size() == 1 && grid[0] == layers[0]) grid.push_back(1);
  if (grid.size() != layers.size() || element_count(grid) == 0 || element_count(layers) == 0 ||
      !std::equal(grid.begin(), grid.end() - 2, layers.begin())) {
    refuse_shape(scales);
  }
  encoding.layer_rows = layers.end()[-2];
  encoding.block_rows = block_size(layers.end()[-2], grid.end()[-2], rows);
  encoding.block_columns = block_size(layers.back(), grid.back(), columns);
  if (encoding.block_rows == 0 || encoding.block_columns == 0) {
    fail(ErrorCode::bad_checkpoint, "config.json gives no size of block for {} scales on {} codes",
         shape_text(scales.shape), shape_text(shape));
  }
  encoding.scales = plain(scales, as_matrix(grid)[0], grid.back());
  // A byte is a bare exponent.
  if (scales.dtype == DType::u8) encoding.scales.stored.dtype = DType::f8_e8m0;
}

void WeightBuilder::finish(const Shape& matrix, Shape shape, bool is_transposed) {
  if (is_transposed) std::swap(shape.back(), shape.end()[-2]);
  weight_.entry.shape = matrix;
  weight_.shape = std::move(shape);
  weight_.is_transposed = is_transposed;
  weight_.encoding = std::make_shared<const Encoding>(std::move(encoding));
}

}  // namespace tensord
