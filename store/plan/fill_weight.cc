#include "store/plan/fill_weight.h"

#include <algorithm>

#include "store/base/fail.h"
#include "store/base/text.h"
#include "store/format/gather.h"
#include "store/tensor/scale.h"

namespace tensord {
namespace {

/// A tile's codes stay in the first or second cache.
constexpr std::int64_t kTileElements = 32 << 10;
constexpr std::int64_t kMostScales = 256 << 10;

std::int64_t row_of_scales(const Encoding& encoding, std::int64_t row) {
  const std::int64_t each = blocks_in(encoding.layer_rows, encoding.block_rows);
  return row / encoding.layer_rows * each + row % encoding.layer_rows / encoding.block_rows;
}

Tile in_blocks_of_columns(const Tile& tile, std::int64_t block) {
  const Run blocks = covering(tile.column, tile.columns, block);
  return {tile.row, tile.rows, blocks.start, blocks.count};
}

/// The scales and zeros that a tile of codes can need.
Tile scales_for(const Encoding& encoding, const Tile& codes) {
  Tile tile = in_blocks_of_columns(codes, encoding.block_columns);
  tile.row = row_of_scales(encoding, codes.row);
  tile.rows = row_of_scales(encoding, codes.row + codes.rows - 1) - tile.row + 1;
  const Shape& grid = encoding.scales.stored.shape;
  if (encoding.block_of_row) tile = {0, grid[0], tile.column, tile.columns};
  if (encoding.block_of_column) tile = {tile.row, tile.rows, 0, grid[1]};
  return tile;
}

Tile order_for(const Encoding& encoding, const Tile& codes) {
  return encoding.block_of_row ? Tile{0, 1, codes.row, codes.rows}
                               : Tile{0, 1, codes.column, codes.columns};
}

const std::optional<Field>& order_of(const Encoding& encoding) {
  return encoding.block_of_row ? encoding.block_of_row : encoding.block_of_column;
}

class TileDecoder {
 public:
  TileDecoder(const Encoding& encoding, const ReadBox& read)
      : encoding_(encoding),
        read_(read),
        codes_(encoding.codes, read),
        scales_(encoding.scales, read) {
    if (encoding.zeros) zeros_.emplace(*encoding.zeros, read);
    if (const auto& order = order_of(encoding)) order_.emplace(*order, read);
  }

  /// The rows go `stride` bytes apart.
  void decode(const Tile& tile, DType dtype, std::byte* out, std::int64_t stride) {
    if (const Tile wanted = scales_for(encoding_, tile); wanted != grid_) read_scales(wanted);
    codes_.load(tile);
    const std::span<const float> order = read_order(tile);
    const auto block = static_cast<std::size_t>(encoding_.block_columns);
    const std::size_t skipped = tile.column % block;
    for (std::int64_t i = 0; i < tile.rows; ++i) {
      const std::int64_t row = encoding_.block_of_row ? static_cast<std::int64_t>(order[i])
                                                      : row_of_scales(encoding_, tile.row + i);
      const std::size_t at = (row - grid_.row) * grid_.columns;
      const RowScales scales{&scale_values_[at], zeros_ ? &zero_values_[at] : nullptr, block,
                             skipped};
      decode_row(codes_.row(i), tile.columns,
                 encoding_.block_of_column ? by_column(scales, order) : scales, dtype,
                 out + i * stride);
    }
  }

 private:
  void read_scales(const Tile& grid) {
    grid_ = grid;
    scale_values_ = scales_.read(grid);
    if (zeros_) zero_values_ = zeros_->read(grid);
    if (encoding_.divisor) {
      divide(scale_values_, FieldReader(*encoding_.divisor, read_).read({0, 1, 0, 1})[0]);
    }
    if (const auto& nesting = encoding_.nesting) {
      FieldReader reader(nesting->outer, read_);
      const std::span<float> outer = reader.read(in_blocks_of_columns(grid, nesting->block));
      nested_.resize(scale_values_.size());
      decode_row({RowCodes::Kind::f32, std::as_bytes(scale_values_).data()}, nested_.size(),
                 {outer.data(), nullptr, static_cast<std::size_t>(nesting->block),
                  static_cast<std::size_t>(grid.column % nesting->block)},
                 DType::f32, reinterpret_cast<std::byte*>(nested_.data()));
      scale_values_ = nested_;
      for (float& scale : scale_values_) scale += nesting->offset;
    }
  }

  std::span<const float> read_order(const Tile& tile) {
    if (!order_) return {};
    const std::span<const float> order = order_->read(order_for(encoding_, tile));
    const std::int64_t blocks = encoding_.block_of_row ? grid_.rows : grid_.columns;
    for (const float block : order) {
      if (block >= 0 && block < static_cast<double>(blocks)) continue;
      fail(ErrorCode::bad_checkpoint, "{} names the group {}, and there are {}",
           quote(order_of(encoding_)->stored.name), block, blocks);
    }
    return order;
  }

  RowScales by_column(const RowScales& blocks, std::span<const float> order) {
    gathered_.resize(2 * order.size());
    for (std::size_t i = 0; i < order.size(); ++i) {
      const auto block = static_cast<std::size_t>(order[i]);
      gathered_[i] = blocks.scales[block];
      if (blocks.zeros != nullptr) gathered_[order.size() + i] = blocks.zeros[block];
    }
    return {gathered_.data(), blocks.zeros != nullptr ? &gathered_[order.size()] : nullptr, 1, 0};
  }

  const Encoding& encoding_;
  const ReadBox& read_;
  FieldReader codes_;
  FieldReader scales_;
  std::optional<FieldReader> zeros_;
  std::optional<FieldReader> order_;
  /// The scales and zeros that were read last.
  Tile grid_;
  std::span<float> scale_values_;
  std::span<float> zero_values_;
  std::vector<float> nested_;
  std::vector<float> gathered_;
};

}  // namespace

void fill_weight(const Encoding& encoding, const Box& box, DType dtype, const ReadBox& read,
                 std::byte* out) {
  const auto [rows, columns] = std::pair(box[0], box[1]);
  const Shape& grid = encoding.scales.stored.shape;
  const std::int64_t widest =
      std::min(kTileElements, kMostScales / (encoding.block_of_row ? grid[0] : 1));
  const std::int64_t width = std::clamp<std::int64_t>(widest / columns.step, 1, columns.count);
  const std::int64_t tallest = std::min(kTileElements / ((width - 1) * columns.step + 1),
                                        kMostScales / (encoding.block_of_column ? grid[1] : 1));
  const std::int64_t height = rows.step > 1 ? 1 : std::max<std::int64_t>(tallest, 1);
  const std::int64_t size = info(dtype).block_bytes;

  TileDecoder decoder(encoding, read);
  std::vector<std::byte> spanned;
  for (std::int64_t left = 0; left < columns.count; left += width) {
    const std::int64_t count = std::min(width, columns.count - left);
    for (std::int64_t top = 0; top < rows.count; top += height) {
      const Tile tile{rows.start + top * rows.step, std::min(height, rows.count - top),
                      columns.start + left * columns.step, (count - 1) * columns.step + 1};
      std::byte* const corner = out + (top * columns.count + left) * size;
      if (columns.step == 1) {
        decoder.decode(tile, dtype, corner, columns.count * size);
        continue;
      }
      spanned.resize(tile.rows * tile.columns * size);
      decoder.decode(tile, dtype, spanned.data(), tile.columns * size);
      const Layout wanted({tile.columns}, {}, {{0, columns.step, count}});
      for (std::int64_t i = 0; i < tile.rows; ++i) {
        gather(wanted, size, &spanned[i * tile.columns * size], corner + i * columns.count * size);
      }
    }
  }
}

void for_each_read(const Encoding& encoding, const Tile& tile,
                   const std::function<void(const Entry&, const Box&)>& visit) {
  const auto read = [&](const Field& field, const Tile& part) {
    visit(field.stored, stored_box(field, part));
    if (field.table) visit(*field.table, whole_box(field.table->shape));
  };
  const Tile grid = scales_for(encoding, tile);
  read(encoding.codes, tile);
  read(encoding.scales, grid);
  if (encoding.zeros) read(*encoding.zeros, grid);
  if (const auto& order = order_of(encoding)) read(*order, order_for(encoding, tile));
  if (encoding.divisor) read(*encoding.divisor, {0, 1, 0, 1});
  if (const auto& nesting = encoding.nesting) {
    read(nesting->outer, in_blocks_of_columns(grid, nesting->block));
  }
}

}  // namespace tensord
