#include "store/tensor/transpose.h"

#include <algorithm>
#include <cstring>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "transpose.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace tensord::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

/// Transposes a square with 16 bytes on a side. The strides are in bytes.
template <typename Lane>
HWY_INLINE void transpose_square(const std::byte* in, std::int64_t in_stride, std::byte* out,
                                 std::int64_t out_stride) {
  constexpr int kSide = 16 / sizeof(Lane);
#if HWY_TARGET == HWY_SCALAR || HWY_HAVE_SCALABLE || HWY_TARGET == HWY_SVE_256 || \
    HWY_TARGET == HWY_SVE2_128
  for (int i = 0; i < kSide * kSide; ++i) {
    std::memcpy(out + i / kSide * out_stride + i % kSide * sizeof(Lane),
                in + i % kSide * in_stride + i / kSide * sizeof(Lane), sizeof(Lane));
  }
#else
  const hn::Full128<Lane> d;
  const hn::Full128<std::uint8_t> bytes;
  hn::Vec<decltype(d)> rows[kSide];
  for (int i = 0; i < kSide; ++i) {
    rows[i] =
        hn::BitCast(d, hn::LoadU(bytes, reinterpret_cast<const std::uint8_t*>(in + i * in_stride)));
  }
  // Each perfect shuffle of the rows moves one bit of an element's row number into its column's.
  for (int done = 1; done < kSide; done *= 2) {
    hn::Vec<decltype(d)> mixed[kSide];
    for (int i = 0; i < kSide / 2; ++i) {
      mixed[2 * i] = hn::InterleaveLower(d, rows[i], rows[i + kSide / 2]);
      mixed[2 * i + 1] = hn::InterleaveUpper(d, rows[i], rows[i + kSide / 2]);
    }
    for (int i = 0; i < kSide; ++i) rows[i] = mixed[i];
  }
  for (int i = 0; i < kSide; ++i) {
    hn::StoreU(hn::BitCast(bytes, rows[i]), bytes,
               reinterpret_cast<std::uint8_t*>(out + i * out_stride));
  }
#endif
}

template <typename Lane>
void transpose_lanes(const std::byte* in, std::int64_t rows, std::int64_t stride,
                     std::int64_t columns, std::byte* out) {
  constexpr std::int64_t kBytes = sizeof(Lane);
  constexpr std::int64_t kSide = 16 / kBytes;
  // A band of rows fills whole cache lines of the output, while its own lines stay in the cache.
  constexpr std::int64_t kBand = 256 / kBytes;
  const auto from = [&](auto row, auto column) { return in + (row * stride + column) * kBytes; };
  const auto to = [&](auto row, auto column) { return out + (column * rows + row) * kBytes; };
  if (rows < kSide || columns < kSide) {
    for (std::int64_t row = 0; row < rows; ++row) {
      for (std::int64_t i = 0; i < columns; ++i) std::memcpy(to(row, i), from(row, i), kBytes);
    }
    return;
  }
  for (std::int64_t top = 0; top < rows; top += kBand) {
    for (std::int64_t left = 0; left < columns; left += kSide) {
      // The last squares overlap those before them.
      const std::int64_t column = std::min(left, columns - kSide);
      for (std::int64_t next = top; next < std::min(top + kBand, rows); next += kSide) {
        const std::int64_t row = std::min(next, rows - kSide);
        transpose_square<Lane>(from(row, column), stride * kBytes, to(row, column), rows * kBytes);
      }
    }
  }
}

void transpose_matrix(std::size_t element_bytes, const std::byte* in, std::int64_t rows,
                      std::int64_t stride, std::int64_t columns, std::byte* out) {
  element_bytes == 2 ? transpose_lanes<std::uint16_t>(in, rows, stride, columns, out)
                     : transpose_lanes<std::uint32_t>(in, rows, stride, columns, out);
}

}  // namespace tensord::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tensord {

HWY_EXPORT(transpose_matrix);

void transpose(std::size_t element_bytes, const std::byte* in, std::int64_t rows,
               std::int64_t stride, std::int64_t columns, std::byte* out) {
  HWY_DYNAMIC_DISPATCH(transpose_matrix)(element_bytes, in, rows, stride, columns, out);
}

}  // namespace tensord
#endif
