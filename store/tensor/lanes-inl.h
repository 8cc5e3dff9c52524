// Loads and stores of one vector of floats in each dtype. Highway includes this once for each
// instruction set, so its guard toggles.
#if defined(TENSORD_LANES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TENSORD_LANES_INL_H
#undef TENSORD_LANES_INL_H
#else
#define TENSORD_LANES_INL_H
#endif

#include <hwy/highway.h>

#include <cstddef>
#include <cstdint>
#include <cstring>

// Below AVX2, Highway 1.0 truncates to f16 and widens its infinities and NaNs wrongly.
#undef TENSORD_NATIVE_F16
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
#define TENSORD_NATIVE_F16 1
#endif

HWY_BEFORE_NAMESPACE();
namespace tensord::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// Both go through a copy, which compiles to nothing, because Highway wants aligned lanes.
template <typename D>
HWY_INLINE auto load_bytes(D d, const std::byte* in) {
  hn::TFromD<D> lanes[hn::MaxLanes(D())];
  std::memcpy(lanes, in, hn::Lanes(d) * sizeof(lanes[0]));
  return hn::LoadU(d, lanes);
}

template <typename D>
HWY_INLINE void store_bytes(hn::Vec<D> vector, D d, std::byte* out) {
  hn::TFromD<D> lanes[hn::MaxLanes(D())];
  hn::StoreU(vector, d, lanes);
  std::memcpy(out, lanes, hn::Lanes(d) * sizeof(lanes[0]));
}

/// The 16-bit patterns at `in`, one in each 32-bit lane.
template <typename D>
HWY_INLINE auto load_halves(D /*floats*/, const std::byte* in) {
  return hn::PromoteTo(hn::RebindToUnsigned<D>(), load_bytes(hn::Rebind<std::uint16_t, D>(), in));
}

template <typename D, typename V>
HWY_INLINE void store_halves(D /*floats*/, V halves, std::byte* out) {
  const hn::Rebind<std::uint16_t, D> d16;
  store_bytes(hn::DemoteTo(d16, hn::BitCast(hn::RebindToSigned<D>(), halves)), d16, out);
}

template <typename D>
HWY_INLINE void store_bf16(hn::Vec<D> value, D d, std::byte* out) {
  const hn::RebindToUnsigned<decltype(d)> du;
  const auto bits = hn::BitCast(du, value);
  const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(du, 1));
  const auto rounded = hn::ShiftRight<16>(hn::Add(hn::Add(bits, odd), hn::Set(du, 0x7fff)));
  const auto is_nan = hn::RebindMask(du, hn::IsNaN(value));
  store_halves(d, hn::IfThenElse(is_nan, hn::Set(du, 0x7fc0), rounded), out);
}

template <typename D>
HWY_INLINE void store_f16(hn::Vec<D> value, D d, std::byte* out) {
#ifdef TENSORD_NATIVE_F16
  const hn::Rebind<hwy::float16_t, decltype(d)> d16;
  store_bytes(hn::DemoteTo(d16, value), d16, out);
#else
  const hn::RebindToSigned<decltype(d)> di;
  const auto magnitude = hn::BitCast(di, hn::Abs(value));
  const auto odd = hn::And(hn::ShiftRight<13>(magnitude), hn::Set(di, 1));
  const auto rebiased = hn::Add(magnitude, hn::Set(di, 0xfff - ((127 - 15) << 23)));
  auto half = hn::Min(hn::ShiftRight<13>(hn::Add(rebiased, odd)), hn::Set(di, 0x7c00));
  // Floats from 0.5 up are spaced as f16's subnormals are, so the addition does the rounding.
  const auto offset = hn::Set(d, 0.5F);
  const auto small =
      hn::Sub(hn::BitCast(di, hn::Add(hn::Abs(value), offset)), hn::BitCast(di, offset));
  half = hn::IfThenElse(hn::Lt(magnitude, hn::Set(di, (127 - 14) << 23)), small, half);
  half = hn::IfThenElse(hn::Gt(magnitude, hn::Set(di, 0x7f800000)), hn::Set(di, 0x7e00), half);
  const auto sign = hn::And(hn::ShiftRight<16>(hn::BitCast(di, value)), hn::Set(di, 0x8000));
  store_halves(d, hn::Or(half, sign), out);
#endif
}

/// Nearly all f8 weights are of this type, and arithmetic is several times as fast as a gather.
template <typename D>
HWY_INLINE hn::Vec<D> load_e4m3(D d, const std::byte* in) {
  const hn::RebindToSigned<decltype(d)> di;
  const auto code = hn::PromoteTo(di, load_bytes(hn::Rebind<std::uint8_t, decltype(d)>(), in));
  const auto magnitude = hn::And(code, hn::Set(di, 0x7f));
  const auto normal = hn::Add(hn::ShiftLeft<20>(magnitude), hn::Set(di, (127 - 7) << 23));
  const auto small = hn::BitCast(di, hn::Mul(hn::ConvertTo(d, magnitude), hn::Set(d, 0x1p-9F)));
  const auto bits = hn::Or(hn::IfThenElse(hn::Lt(magnitude, hn::Set(di, 8)), small, normal),
                           hn::ShiftLeft<24>(hn::Xor(code, magnitude)));
  const auto is_nan = hn::Eq(magnitude, hn::Set(di, 0x7f));
  return hn::BitCast(d, hn::IfThenElse(is_nan, hn::Set(di, 0x7fc00000), bits));
}

}  // namespace tensord::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
