#include "store/tensor/kernels.h"

#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "store/tensor/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tensord::HWY_NAMESPACE {
namespace {

/// Calls step(d, i) for whole vectors of floats, then for single lanes up to `count`.
template <typename Step>
HWY_INLINE void for_each_vector(std::size_t count, const Step& step) {
  const hn::ScalableTag<float> d;
  const std::size_t lanes = hn::Lanes(d);
  std::size_t i = 0;
  // Unrolled, this is a tenth slower from main memory.
  for (; i + lanes <= count; i += lanes) step(d, i);
  for (; i < count; ++i) step(hn::CappedTag<float, 1>(), i);
}

void decode_bf16(const std::byte* in, std::size_t count, float* out) {
  for_each_vector(count, [=](auto d, std::size_t i) HWY_ATTR {
    hn::StoreU(hn::BitCast(d, hn::ShiftLeft<16>(load_halves(d, in + 2 * i))), d, out + i);
  });
}

void decode_f16(const std::byte* in, std::size_t count, float* out) {
  for_each_vector(count, [=](auto d, std::size_t i) HWY_ATTR {
#ifdef TENSORD_NATIVE_F16
    const hn::Rebind<hwy::float16_t, decltype(d)> d16;
    hn::StoreU(hn::PromoteTo(d, load_bytes(d16, in + 2 * i)), d, out + i);
#else
    const hn::RebindToSigned<decltype(d)> di;
    const auto half = hn::BitCast(di, load_halves(d, in + 2 * i));
    const auto magnitude = hn::And(half, hn::Set(di, 0x7fff));
    const auto bias = hn::IfThenElse(hn::Gt(magnitude, hn::Set(di, 0x7bff)),
                                     hn::Set(di, (255 - 31) << 23), hn::Set(di, (127 - 15) << 23));
    const auto normal = hn::Add(hn::ShiftLeft<13>(magnitude), bias);
    const auto small = hn::BitCast(di, hn::Mul(hn::ConvertTo(d, magnitude), hn::Set(d, 0x1p-24F)));
    const auto bits = hn::IfThenElse(hn::Lt(magnitude, hn::Set(di, 0x400)), small, normal);
    const auto sign = hn::ShiftLeft<16>(hn::Xor(half, magnitude));
    hn::StoreU(hn::BitCast(d, hn::Or(bits, sign)), d, out + i);
#endif
  });
}

void encode_bf16(const float* in, std::size_t count, std::byte* out) {
  for_each_vector(count, [=](auto d, std::size_t i)
                             HWY_ATTR { store_bf16(hn::LoadU(d, in + i), d, out + 2 * i); });
}

void encode_f16(const float* in, std::size_t count, std::byte* out) {
  for_each_vector(count, [=](auto d, std::size_t i)
                             HWY_ATTR { store_f16(hn::LoadU(d, in + i), d, out + 2 * i); });
}

void encode_f32(const float* in, std::size_t count, std::byte* out) {
  std::memcpy(out, in, count * sizeof(float));
}

/// The compiler vectorises this for each target, and rounds as the language says.
template <typename Stored, typename Value = Stored>
void decode_number(const std::byte* HWY_RESTRICT in, std::size_t count, float* HWY_RESTRICT out) {
#pragma GCC unroll 4
  for (std::size_t i = 0; i < count; ++i) {
    Stored value;
    std::memcpy(&value, in + i * sizeof(value), sizeof(value));
    out[i] = static_cast<float>(static_cast<Value>(value));
  }
}

/// The value of a pattern that has a sign bit, then exponent and mantissa bits.
float minifloat(int bits, int exponent_bits, int mantissa_bits, int bias) {
  const int mantissa = bits & ((1 << mantissa_bits) - 1);
  const int exponent = (bits >> mantissa_bits) & ((1 << exponent_bits) - 1);
  const int significand = exponent == 0 ? 2 * mantissa : mantissa + (1 << mantissa_bits);
  const float value = std::ldexp(static_cast<float>(significand), exponent - bias - mantissa_bits);
  return (bits >> (exponent_bits + mantissa_bits)) != 0 ? -value : value;
}

float value_of(DType dtype, int bits) {
  constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
  const int magnitude = bits & 0x7f;
  switch (dtype) {
    case DType::f8_e4m3fnuz: return bits == 0x80 ? kNan : minifloat(bits, 4, 3, 8);
    case DType::f8_e5m2fnuz: return bits == 0x80 ? kNan : minifloat(bits, 5, 2, 16);
    case DType::f8_e8m0: return bits == 0xff ? kNan : std::ldexp(1.0F, bits - 127);
    case DType::f8_e5m3fnu: return bits == 0xff ? kNan : minifloat(bits, 5, 3, 15);
    case DType::f4: return minifloat(bits & 0xf, 2, 1, 1);
    default: {  // f8_e5m2
      const float value = minifloat(bits, 5, 2, 15);
      return magnitude > 0x7c ? kNan : magnitude == 0x7c ? value * HUGE_VALF : value;
    }
  }
}

template <DType dtype>
const float* table() {
  static const auto values = [] {
    std::array<float, 256> all{};
    for (int bits = 0; bits < 256; ++bits) all[bits] = value_of(dtype, bits);
    return all;
  }();
  return values.data();
}

template <DType dtype>
void decode_f8(const std::byte* in, std::size_t count, float* out) {
  const float* values = table<dtype>();
  for_each_vector(count, [=](auto d, std::size_t i) HWY_ATTR {
    const auto bits = load_bytes(hn::Rebind<std::uint8_t, decltype(d)>(), in + i);
    const auto index = hn::PromoteTo(hn::RebindToSigned<decltype(d)>(), bits);
    hn::StoreU(hn::GatherIndex(d, values, index), d, out + i);
  });
}

void decode_e4m3(const std::byte* in, std::size_t count, float* out) {
  for_each_vector(
      count, [=](auto d, std::size_t i) HWY_ATTR { hn::StoreU(load_e4m3(d, in + i), d, out + i); });
}

void decode_f4(const std::byte* in, std::size_t count, float* out) {
  const float* values = table<DType::f4>();
  for (std::size_t i = 0; i < count / 2; ++i) {
    out[2 * i] = values[std::to_integer<int>(in[i])];
    out[2 * i + 1] = values[std::to_integer<int>(in[i] >> 4)];
  }
}

}  // namespace

Decoder find_decoder(DType dtype) {
  switch (dtype) {
    case DType::boolean: return decode_number<std::uint8_t, bool>;
    case DType::u8: return decode_number<std::uint8_t>;
    case DType::u16: return decode_number<std::uint16_t>;
    case DType::u32: return decode_number<std::uint32_t>;
    case DType::u64: return decode_number<std::uint64_t>;
    case DType::i8: return decode_number<std::int8_t>;
    case DType::i16: return decode_number<std::int16_t>;
    case DType::i32: return decode_number<std::int32_t>;
    case DType::i64: return decode_number<std::int64_t>;
    case DType::f16: return decode_f16;
    case DType::bf16: return decode_bf16;
    case DType::f32: return decode_number<float>;
    case DType::f64: return decode_number<double>;
    case DType::f8_e4m3: return decode_e4m3;
    case DType::f8_e5m2: return decode_f8<DType::f8_e5m2>;
    case DType::f8_e4m3fnuz: return decode_f8<DType::f8_e4m3fnuz>;
    case DType::f8_e5m2fnuz: return decode_f8<DType::f8_e5m2fnuz>;
    case DType::f8_e8m0: return decode_f8<DType::f8_e8m0>;
    case DType::f8_e5m3fnu: return decode_f8<DType::f8_e5m3fnu>;
    case DType::f4: return decode_f4;
    default: return nullptr;
  }
}

Encoder find_encoder(DType dtype) {
  switch (dtype) {
    case DType::f16: return encode_f16;
    case DType::bf16: return encode_bf16;
    case DType::f32: return encode_f32;
    default: return nullptr;
  }
}

}  // namespace tensord::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tensord {

HWY_EXPORT(find_decoder);
HWY_EXPORT(find_encoder);

Decoder element_decoder(DType dtype) { return HWY_DYNAMIC_DISPATCH(find_decoder)(dtype); }
Encoder element_encoder(DType dtype) { return HWY_DYNAMIC_DISPATCH(find_encoder)(dtype); }

}  // namespace tensord
#endif
