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

void scale_row(const float* codes, std::size_t count, const RowScales& row, float* out) {
  const float* const scales = row.scales;
  const float* const zeros = row.zeros;
  if (row.block == 1) {
    return for_each_vector(count, [=](auto d, std::size_t i) HWY_ATTR {
      const auto zero = zeros != nullptr ? hn::LoadU(d, zeros + i) : hn::Zero(d);
      hn::StoreU(hn::Mul(hn::Sub(hn::LoadU(d, codes + i), zero), hn::LoadU(d, scales + i)), d,
                 out + i);
    });
  }
  for (std::size_t g = 0, length = row.block - row.skipped; count > 0; ++g, length = row.block) {
    length = std::min(length, count);
    const float scale = scales[g];
    const float zero = zeros != nullptr ? zeros[g] : 0;
    for_each_vector(length, [=](auto d, std::size_t i) HWY_ATTR {
      hn::StoreU(hn::Mul(hn::Sub(hn::LoadU(d, codes + i), hn::Set(d, zero)), hn::Set(d, scale)), d,
                 out + i);
    });
    codes += length;
    out += length;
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

/// Does whole vectors of 4-bit codes where 16 levels fit in two registers. Returns the bytes done.
std::size_t look_up_nibbles([[maybe_unused]] const std::uint8_t* in,
                            [[maybe_unused]] std::size_t bytes,
                            [[maybe_unused]] const float* levels, [[maybe_unused]] bool high_first,
                            [[maybe_unused]] float* out) {
  std::size_t i = 0;
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
  const hn::ScalableTag<float> d;
  const hn::RebindToUnsigned<decltype(d)> codes;
  const hn::Repartition<std::uint64_t, decltype(d)> pairs;
  const hn::Half<decltype(codes)> words;
  const hn::Rebind<std::uint8_t, decltype(words)> packed;
  constexpr std::uint32_t kLanes = hn::MaxLanes(decltype(d)());
  const auto lower = hn::LoadU(d, levels);
  const auto upper = hn::LoadU(d, levels + 16 - kLanes);
  const auto shifts = hn::BitCast(codes, hn::Set(pairs, high_first ? 4 : std::uint64_t{4} << 32));
  for (; i + kLanes / 2 <= bytes; i += kLanes / 2) {
    const auto once = hn::PromoteTo(pairs, hn::PromoteTo(words, hn::LoadU(packed, in + i)));
    const auto code = hn::Shr(hn::BitCast(codes, hn::Or(once, hn::ShiftLeft<32>(once))), shifts);
    const auto lane = hn::IndicesFromVec(d, hn::And(code, hn::Set(codes, kLanes - 1)));
    auto level = hn::TableLookupLanes(lower, lane);
    if constexpr (kLanes < 16) {
      const auto is_upper = hn::RebindMask(d, hn::TestBit(code, hn::Set(codes, 8)));
      level = hn::IfThenElse(is_upper, hn::TableLookupLanes(upper, lane), level);
    }
    hn::StoreU(level, d, out + 2 * i);
  }
#endif
  return i;
}

template <int kBits>
void look_up_bits(const std::uint8_t* HWY_RESTRICT in, std::size_t bytes,
                  const float* HWY_RESTRICT levels, bool high_first, float* HWY_RESTRICT out) {
  constexpr int kEach = 8 / kBits;
  std::size_t i = kBits == 4 ? look_up_nibbles(in, bytes, levels, high_first, out) : 0;
  for (; i < bytes; ++i) {
    for (int j = 0; j < kEach; ++j) {
      out[i * kEach + j] =
          levels[in[i] >> kBits * (high_first ? kEach - 1 - j : j) & ((1 << kBits) - 1)];
    }
  }
}

void look_up_codes(std::span<const std::byte> packed, std::span<const float> levels,
                   bool high_first, float* out) {
  const auto* in = reinterpret_cast<const std::uint8_t*>(packed.data());
  if (levels.size() == 4) look_up_bits<2>(in, packed.size(), levels.data(), false, out);
  if (levels.size() == 16) look_up_bits<4>(in, packed.size(), levels.data(), high_first, out);
  if (levels.size() == 256) look_up_bits<8>(in, packed.size(), levels.data(), false, out);
}

/// Interleaves the nibbles of each word's halves. The compiler vectorises it.
void order_nibbles(std::span<std::uint32_t> words) {
  for (std::uint32_t& word : words) {
    const std::uint32_t bytes = (word ^ word >> 8) & 0x0000ff00;
    word ^= bytes | bytes << 8;
    const std::uint32_t nibbles = (word ^ word >> 4) & 0x00f000f0;
    word ^= nibbles | nibbles << 4;
  }
}

}  // namespace tensord::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tensord {

HWY_EXPORT(scale_row);
HWY_EXPORT(bits_of_words);
HWY_EXPORT(look_up_codes);
HWY_EXPORT(order_nibbles);

void look_up(std::span<const std::byte> packed, std::span<const float> levels, bool high_first,
             float* out) {
  HWY_DYNAMIC_DISPATCH(look_up_codes)(packed, levels, high_first, out);
}

void put_nibbles_in_order(std::span<std::uint32_t> words) {
  HWY_DYNAMIC_DISPATCH(order_nibbles)(words);
}

void apply_scales(const float* codes, std::size_t count, const RowScales& row, float* out) {
  HWY_DYNAMIC_DISPATCH(scale_row)(codes, count, row, out);
}

void take_bits(const std::uint32_t* words, std::size_t count, int shift, int bits, float* out) {
  HWY_DYNAMIC_DISPATCH(bits_of_words)(words, count, shift, bits, out);
}

}  // namespace tensord
#endif
