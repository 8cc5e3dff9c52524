#include "store/tensor/scale.h"

#include <algorithm>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "scale.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "store/tensor/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tensord::HWY_NAMESPACE {
namespace {

/// The shortest usual block has 16 elements.
using Floats = hn::CappedTag<float, 16>;

/// The levels of the codes from the one at place `i` in the bytes. For a whole vector, `i` is even.
template <int kBits, typename D>
HWY_INLINE hn::Vec<D> load_packed(D d, const RowCodes& codes, std::size_t i) {
  constexpr std::size_t kEach = 8 / kBits;
  const auto* in = reinterpret_cast<const std::uint8_t*>(codes.data);
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
  // Here 16 levels fit in one register, or in two.
  if constexpr (constexpr std::uint32_t kLanes = hn::MaxLanes(D()); kBits == 4 && kLanes >= 8) {
    const hn::RebindToUnsigned<D> du;
    const hn::Repartition<std::uint64_t, D> pairs;
    const hn::Half<decltype(du)> words;
    const hn::Rebind<std::uint8_t, decltype(words)> bytes;
    const auto shifts =
        hn::BitCast(du, hn::Set(pairs, codes.high_first ? 4 : std::uint64_t{4} << 32));
    const auto once = hn::PromoteTo(pairs, hn::PromoteTo(words, hn::LoadU(bytes, in + i / 2)));
    const auto code = hn::Shr(hn::BitCast(du, hn::Or(once, hn::ShiftLeft<32>(once))), shifts);
    const auto lane = hn::IndicesFromVec(d, hn::And(code, hn::Set(du, kLanes - 1)));
    const auto lower = hn::TableLookupLanes(hn::LoadU(d, codes.levels), lane);
    if constexpr (kLanes == 16) return lower;
    return hn::IfThenElse(hn::RebindMask(d, hn::TestBit(code, hn::Set(du, 8))),
                          hn::TableLookupLanes(hn::LoadU(d, codes.levels + 8), lane), lower);
  }
#endif
  float lanes[hn::MaxLanes(D())];
  for (std::size_t lane = 0; lane < hn::Lanes(d); ++lane, ++i) {
    const std::size_t place = codes.high_first ? kEach - 1 - i % kEach : i % kEach;
    lanes[lane] = codes.levels[in[i / kEach] >> kBits * place & ((1 << kBits) - 1)];
  }
  return hn::LoadU(d, lanes);
}

template <typename D>
HWY_INLINE hn::Vec<D> load_from_words(D d, const RowCodes& codes, std::size_t i) {
  const hn::RebindToSigned<D> di;
  const auto shifted = hn::ShiftRightSame(load_bytes(di, codes.data + 4 * i), codes.shift);
  return hn::ConvertTo(d, hn::And(shifted, hn::Set(di, (1 << codes.bits) - 1)));
}

/// Each value goes from its code to its place in one pass, in registers. The arguments are copies,
/// so that the compiler knows that no store changes them.
template <DType kDType, typename Load>
HWY_NOINLINE void scale_row(const RowCodes codes, std::size_t count, const RowScales row,
                            std::byte* out, const Load load) {
  const auto put = [&](auto d, std::size_t i, auto zero, auto scale) HWY_ATTR {
    const auto value = hn::Mul(hn::Sub(load(d, codes, codes.skipped + i), zero), scale);
    if constexpr (kDType == DType::f32) store_bytes(value, d, out + 4 * i);
    if constexpr (kDType == DType::f16) store_f16(value, d, out + 2 * i);
    if constexpr (kDType == DType::bf16) store_bf16(value, d, out + 2 * i);
  };
  const Floats whole;
  const std::size_t lanes = hn::Lanes(whole);
  // Vectors start on a byte's boundary, and the last overlaps the one before it.
  const auto cover = [&](std::size_t i, std::size_t end, const auto& step) HWY_ATTR {
    if ((codes.skipped + i) % 2 != 0) step(hn::CappedTag<float, 1>(), i++);
    if (const std::size_t even = end - (end - i) % 2; lanes > 1 && even - i >= lanes) {
      for (; i < even; i += lanes) step(whole, std::min(i, even - lanes));
      i = even;
    }
    for (; i < end; ++i) step(hn::CappedTag<float, 1>(), i);
  };
  if (row.block == 1) {
    return cover(0, count, [&](auto d, std::size_t i) HWY_ATTR {
      put(d, i, row.zeros != nullptr ? hn::LoadU(d, row.zeros + i) : hn::Zero(d),
          hn::LoadU(d, row.scales + i));
    });
  }
  std::size_t done = 0;
  std::size_t block = 0;
  const auto step = [&](auto d, std::size_t i) HWY_ATTR {
    put(d, i, hn::Set(d, row.zeros != nullptr ? row.zeros[block] : 0),
        hn::Set(d, row.scales[block]));
  };
  for (std::size_t length = row.block - row.skipped; done < count; ++block, length = row.block) {
    // A block can be as short as one vector, so whole ones get a loop with nothing else in it.
    if (length == row.block && length % lanes == 0 && (codes.skipped + done) % 2 == 0) {
      for (; count - done > length; ++block) {
        for (const std::size_t end = done + length; done < end; done += lanes) step(whole, done);
      }
    }
    length = std::min(length, count - done);
    cover(done, done + length, step);
    done += length;
  }
}

}  // namespace

void decode_codes(const RowCodes& codes, std::size_t count, const RowScales& row, DType dtype,
                  std::byte* out) {
  const auto with = [&](auto load) HWY_ATTR {
    if (dtype == DType::f32) scale_row<DType::f32>(codes, count, row, out, load);
    if (dtype == DType::f16) scale_row<DType::f16>(codes, count, row, out, load);
    if (dtype == DType::bf16) scale_row<DType::bf16>(codes, count, row, out, load);
  };
  using In = const RowCodes&;
  using enum RowCodes::Kind;
  if (codes.kind == f32)
    return with([](auto d, In in, std::size_t i)
                    HWY_ATTR { return load_bytes(d, in.data + 4 * i); });
  if (codes.kind == e4m3)
    return with([](auto d, In in, std::size_t i) HWY_ATTR { return load_e4m3(d, in.data + i); });
  if (codes.kind == in_words)
    return with([](auto d, In in, std::size_t i) HWY_ATTR { return load_from_words(d, in, i); });
  if (codes.bits == 2)
    return with([](auto d, In in, std::size_t i) HWY_ATTR { return load_packed<2>(d, in, i); });
  if (codes.bits == 4)
    return with([](auto d, In in, std::size_t i) HWY_ATTR { return load_packed<4>(d, in, i); });
  with([](auto d, In in, std::size_t i) HWY_ATTR { return load_packed<8>(d, in, i); });
}

// The compiler vectorises these two.

void divide_all(std::span<float> values, float divisor) {
  for (float& value : values) value /= divisor;
}

/// Interleaves the nibbles of each word's halves.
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

HWY_EXPORT(decode_codes);
HWY_EXPORT(divide_all);
HWY_EXPORT(order_nibbles);

void decode_row(const RowCodes& codes, std::size_t count, const RowScales& scales, DType dtype,
                std::byte* out) {
  HWY_DYNAMIC_DISPATCH(decode_codes)(codes, count, scales, dtype, out);
}

void divide(std::span<float> values, float divisor) {
  HWY_DYNAMIC_DISPATCH(divide_all)(values, divisor);
}

void put_nibbles_in_order(std::span<std::uint32_t> words) {
  HWY_DYNAMIC_DISPATCH(order_nibbles)(words);
}

}  // namespace tensord
#endif
