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

// An array cannot hold vectors whose size is known only at run time.
#undef TENSORD_VECTOR_TILES
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_SSSE3 || HWY_TARGET == HWY_NEON
#define TENSORD_VECTOR_TILES 1

/// 16 bytes from each of some places that are `stride` bytes apart.
template <typename Bytes>
HWY_INLINE auto load_blocks(Bytes d, const std::byte* in, std::int64_t stride) {
  constexpr std::int64_t kBlocks = hn::MaxLanes(Bytes()) / 16;
  if constexpr (kBlocks == 1) {
    return hn::LoadU(d, reinterpret_cast<const std::uint8_t*>(in));
  } else {
    const hn::Half<Bytes> half;
    return hn::Combine(d, load_blocks(half, in + kBlocks / 2 * stride, stride),
                       load_blocks(half, in, stride));
  }
}

/// Transposes 16 bytes of as many rows as a vector has lanes. The strides are in bytes.
template <typename D>
HWY_INLINE void transpose_tile(D d, const std::byte* in, std::int64_t stride, std::byte* out,
                               std::int64_t out_stride) {
  constexpr int kSide = 16 / sizeof(hn::TFromD<D>);
  const hn::Repartition<std::uint8_t, D> bytes;
  hn::Vec<D> rows[kSide];
  for (int i = 0; i < kSide; ++i)
    rows[i] = hn::BitCast(d, load_blocks(bytes, in + i * stride, kSide * stride));
  // Each perfect shuffle of the rows moves one bit of an element's row number into its column's.
  for (int done = 1; done < kSide; done *= 2) {
    hn::Vec<D> mixed[kSide];
    for (int i = 0; i < kSide; i += 2) {
      mixed[i] = hn::InterleaveLower(d, rows[i / 2], rows[(i + kSide) / 2]);
      mixed[i + 1] = hn::InterleaveUpper(d, rows[i / 2], rows[(i + kSide) / 2]);
    }
    for (int i = 0; i < kSide; ++i) rows[i] = mixed[i];
  }
  for (int i = 0; i < kSide; ++i) {
    hn::StoreU(hn::BitCast(bytes, rows[i]), bytes,
               reinterpret_cast<std::uint8_t*>(out + i * out_stride));
  }
}
#endif

template <typename Lane>
void transpose_lanes(const std::byte* in, std::int64_t rows, std::int64_t stride,
                     std::int64_t columns, std::byte* out, std::int64_t out_stride) {
  constexpr std::int64_t kBytes = sizeof(Lane);
  // A band of rows fills whole cache lines of the output, while its own lines stay in the cache.
  constexpr std::int64_t kBand = 256 / kBytes;
  const auto from = [&](auto row, auto column) { return in + (row * stride + column) * kBytes; };
  const auto to = [&](auto row, auto column) { return out + (column * out_stride + row) * kBytes; };
  for (std::int64_t top = 0; top < rows; top += kBand) {
    const std::int64_t bottom = std::min(top + kBand, rows);
#ifdef TENSORD_VECTOR_TILES
    constexpr std::int64_t kSide = 16 / kBytes;
    const hn::ScalableTag<Lane> d;
    if (const std::int64_t height = hn::Lanes(d); rows >= height && columns >= kSide) {
      // The last tiles overlap those before them.
      for (std::int64_t left = 0; left < columns; left += kSide) {
        const std::int64_t column = std::min(left, columns - kSide);
        for (std::int64_t next = top; next < bottom; next += height) {
          const std::int64_t row = std::min(next, rows - height);
          transpose_tile(d, from(row, column), stride * kBytes, to(row, column),
                         out_stride * kBytes);
        }
      }
      continue;
    }
#endif
    for (std::int64_t i = 0; i < columns; ++i) {
      for (std::int64_t row = top; row < bottom; ++row)
        std::memcpy(to(row, i), from(row, i), kBytes);
    }
  }
}

void transpose_matrix(std::size_t element_bytes, const std::byte* in, std::int64_t rows,
                      std::int64_t stride, std::int64_t columns, std::byte* out,
                      std::int64_t out_stride) {
  element_bytes == 2 ? transpose_lanes<std::uint16_t>(in, rows, stride, columns, out, out_stride)
                     : transpose_lanes<std::uint32_t>(in, rows, stride, columns, out, out_stride);
}

}  // namespace tensord::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tensord {

HWY_EXPORT(transpose_matrix);

void transpose(std::size_t element_bytes, const std::byte* in, std::int64_t rows,
               std::int64_t stride, std::int64_t columns, std::byte* out, std::int64_t out_stride) {
  HWY_DYNAMIC_DISPATCH(transpose_matrix)(element_bytes, in, rows, stride, columns, out, out_stride);
}

}  // namespace tensord
#endif
