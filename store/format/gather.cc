#include "store/format/gather.h"

#include <algorithm>
#include <cstring>

#include "store/tensor/transpose.h"

namespace tensord {
namespace {

/// Copies a matrix whose columns are not adjacent. In a transposed matrix consecutive rows share
/// cache lines, so it works in tiles, which use all of a line before it is evicted.
template <std::size_t kBytes>
void copy_tiled(const std::byte* in, Layout::Loop rows, Layout::Loop columns, std::byte* out) {
  const std::int64_t width = rows.stride < columns.stride ? 8 : columns.count;
  for (std::int64_t left = 0; left < columns.count; left += width) {
    const std::int64_t count = std::min(width, columns.count - left);
    for (std::int64_t row = 0; row < rows.count; ++row) {
      const std::byte* from = in + (row * rows.stride + left * columns.stride) * kBytes;
      std::byte* to = out + (row * columns.count + left) * kBytes;
      for (std::int64_t i = 0; i < count; ++i) {
        std::memcpy(to + i * kBytes, from + i * columns.stride * kBytes, kBytes);
      }
    }
  }
}

void copy_matrix(std::size_t bytes, const std::byte* in, Layout::Loop rows, Layout::Loop columns,
                 std::byte* out) {
  if (columns.stride == 1) {
    const std::size_t row_bytes = columns.count * bytes;
    for (std::int64_t row = 0; row < rows.count; ++row) {
      std::memcpy(out + row * row_bytes, in + row * rows.stride * bytes, row_bytes);
    }
    return;
  }
  if (rows.stride == 1 && (bytes == 2 || bytes == 4)) {
    return transpose(bytes, in, columns.count, columns.stride, rows.count, out, columns.count);
  }
  switch (bytes) {
    case 1: return copy_tiled<1>(in, rows, columns, out);
    case 2: return copy_tiled<2>(in, rows, columns, out);
    case 4: return copy_tiled<4>(in, rows, columns, out);
    case 8: return copy_tiled<8>(in, rows, columns, out);
    default: return copy_tiled<16>(in, rows, columns, out);
  }
}

}  // namespace

Layout::Layout(const Shape& shape, const Shape& strides, const Box& box) {
  std::int64_t row_major = 1;
  for (std::size_t dim = box.size(); dim-- > 0;) {
    const std::int64_t stride = strides.empty() ? row_major : strides[dim];
    row_major *= shape[dim];
    start += box[dim].start * stride;
    if (box[dim].count == 1) continue;
    const Loop loop{box[dim].count, box[dim].step * stride};
    if (!loops.empty() && loops.back().count * loops.back().stride == loop.stride) {
      loops.back().count *= loop.count;
    } else {
      loops.push_back(loop);
    }
  }
  while (loops.size() < 2) loops.push_back({1, 1});
  std::ranges::reverse(loops);
}

std::int64_t Layout::count() const {
  std::int64_t product = 1;
  for (const Loop& loop : loops) product *= loop.count;
  return product;
}

std::optional<Box> Layout::as_box(const Shape& shape) const {
  std::vector<Loop> left = loops;
  std::erase_if(left, [](const Loop& loop) { return loop.count == 1; });
  Box box(shape.size());
  std::int64_t row = 1;
  for (std::size_t dim = shape.size(); dim-- > 0; row *= shape[dim]) {
    const std::int64_t size = shape[dim];
    Run& run = box[dim] = {start / row % size, 1, 1};
    if (left.empty() || left.back().stride >= row * size) continue;
    Loop& loop = left.back();
    if (loop.stride % row != 0) return std::nullopt;
    run.step = loop.stride / row;
    run.count = std::min(loop.count, (size - 1 - run.start) / run.step + 1);
    if (run.count == loop.count) {
      left.pop_back();
    } else if (run.count * run.step == size && loop.count % run.count == 0) {
      loop = {loop.count / run.count, row * size};  // It goes on in the next dimension.
    } else {
      return std::nullopt;
    }
  }
  return left.empty() ? std::optional(box) : std::nullopt;
}

std::int64_t Layout::end() const {
  std::int64_t last = start;
  for (const Loop& loop : loops) last += (loop.count - 1) * loop.stride;
  return last + 1;
}

void gather(const Layout& layout, std::size_t element_bytes, const std::byte* first,
            std::byte* out) {
  if (element_bytes == 0) return;
  const Layout::Loop columns = layout.loops.back();
  const Layout::Loop rows = layout.loops[layout.loops.size() - 2];
  layout.for_each_offset(2, [&](std::int64_t offset) {
    copy_matrix(element_bytes, first + (offset - layout.start) * element_bytes, rows, columns, out);
    out += rows.count * columns.count * element_bytes;
  });
}

void scatter(const std::byte* in, std::int64_t rows, std::size_t bytes, std::byte* out,
             std::size_t stride) {
  const auto copy = [&](auto size) {
    for (std::int64_t row = 0; row < rows; ++row)
      std::memcpy(out + row * stride, in + row * size, size);
  };
  // Where a row is one element, a call for each would take most of the time.
  switch (bytes) {
    case 2: return copy(std::integral_constant<std::size_t, 2>());
    case 4: return copy(std::integral_constant<std::size_t, 4>());
    default: return copy(bytes);
  }
}

}  // namespace tensord
