#include "store/tensor/scale.h"

#include <algorithm>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "scale.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace tensord::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

/// Calls step(tag, i) for whole vectors, and then for single lanes. The shortest usual block is 16.
template <typename Step>
HWY_INLINE void for_each_vector(std::size_t count, const Step& step) {
  const hn::CappedTag<float, 16> d;
  std::size_t i = 0;
  for (; i + hn::Lanes(d) <= count; i += hn::Lanes(d)) step(d, i);
  for (; i < count; ++i) step(hn::CappedTag<float, 1>(), i);
}

void scale_row(float* codes, std::size_t count, const RowScales& row) {
  const float* const scales = row.scales;
  const float* const zeros = row.zeros;
  if (row.block == 1) {
    return for_each_vector(count, [=](auto d, std::size_t i) HWY_ATTR {
      const auto zero = zeros != nullptr ? hn::LoadU(d, zeros + i) : hn::Zero(d);
      hn::StoreU(hn::Mul(hn::Sub(hn::LoadU(d, codes + i), zero), hn::LoadU(d, scales + i)), d,
                 codes + i);
    });
  }
  for (std::size_t g = 0, length = row.block - row.skipped; count > 0; ++g, length = row.block) {
    length = std::min(length, count);
    const float scale = scales[g];
    const float zero = zeros != nullptr ? zeros[g] : 0;
    for_each_vector(length, [=](auto d, std::size_t i) HWY_ATTR {
      hn::StoreU(hn::Mul(hn::Sub(hn::LoadU(d, codes + i), hn::Set(d, zero)), hn::Set(d, scale)), d,
                 codes + i);
    });
    codes += length;
    count -= length;
  }
}

void bits_of_words(const std::uint32_t* words, std::size_t count, int shift, int bits, float* out) {
  const auto* signed_words = reinterpret_cast<const std::int32_t*>(words);
  for_each_vector(count, [=](auto d, std::size_t i) HWY_ATTR {
    const hn::RebindToSigned<decltype(d)> ints;
    const auto shifted = hn::ShiftRightSame(hn::LoadU(ints, signed_words + i), shift);
    hn::StoreU(hn::ConvertTo(d, hn::And(shifted, hn::Set(ints, (1 << bits) - 1))), d, out + i);
  });
}

}  // namespace tensord::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tensord {

HWY_EXPORT(scale_row);
HWY_EXPORT(bits_of_words);

void apply_scales(float* codes, std::size_t count, const RowScales& row) {
  HWY_DYNAMIC_DISPATCH(scale_row)(codes, count, row);
}

void take_bits(const std::uint32_t* words, std::size_t count, int shift, int bits, float* out) {
  HWY_DYNAMIC_DISPATCH(bits_of_words)(words, count, shift, bits, out);
}

}  // namespace tensord
#endif
