// Decodes GGUF's quantised block types to f32.
//
// Every block type is groups of 16 or 32 small integers, with a scale and perhaps an offset for
// each group. A kernel says where the bits of these lie. It multiplies and adds in the order that
// ggml does, and rounds after each step, so the results are equal bit for bit.
#include "store/tensor/dequantise.h"

#include <array>
#include <bit>
#include <cstdint>
#include <cstring>

#include "store/tensor/codebooks.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "dequantise.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace tensord::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

using Block = const std::uint8_t*;
using Table = std::array<std::int8_t, 16>;

/// No vector is longer than the shortest group.
constexpr std::size_t kGroup = 16;
using Floats = hn::CappedTag<float, kGroup>;
using Ints = hn::RebindToSigned<Floats>;
using IntVector = hn::Vec<Ints>;

alignas(16) constexpr Table kNonLinear = {-127, -104, -83, -65, -49, -35, -22, -10,
                                          1,    13,   25,  38,  53,  69,  89,  113};
/// Twice the values of E2M1, which makes them integers.
alignas(16) constexpr Table kDoubledFp4 = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

template <typename Word>
HWY_INLINE Word word(Block at) {
  Word value;
  std::memcpy(&value, at, sizeof(value));
  return value;
}

HWY_INLINE float half(Block at) {
  const std::uint32_t bits = word<std::uint16_t>(at);
  const std::uint32_t magnitude = bits & 0x7fff;
  const std::uint32_t bias = magnitude >= 0x7c00 ? 255 - 31 : 127 - 15;
  const std::uint32_t wide =
      magnitude < 0x400 ? std::bit_cast<std::uint32_t>(static_cast<float>(magnitude) * 0x1p-24F)
                        : (magnitude << 13) + (bias << 23);
  return std::bit_cast<float>(wide | (bits ^ magnitude) << 16);
}

/// `width` bits from bit `shift` of each of the bytes at `at`, one byte to a lane.
HWY_INLINE IntVector field(Block at, int shift, int width) {
  const auto bytes = hn::PromoteTo(Ints(), hn::LoadU(hn::Rebind<std::uint8_t, Ints>(), at));
  return hn::And(hn::ShiftRightSame(bytes, shift), hn::Set(Ints(), (1 << width) - 1));
}

/// The elements from `i` of 32 that 16 bytes hold: all the low nibbles, then all the high ones.
HWY_INLINE IntVector nibbles(Block at, std::size_t i) { return field(at + i % 16, i / 16 * 4, 4); }

/// As nibbles(), with bit n of the word at `high` as a fifth bit for element n.
HWY_INLINE IntVector five_bits(Block high, Block low, std::size_t i) {
  alignas(64) static constexpr std::int32_t kLaneBits[kGroup] = {
      1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384, 32768};
  const auto bits = hn::Set(Ints(), static_cast<std::int32_t>(word<std::uint32_t>(high) >> i));
  const auto is_set = hn::TestBit(bits, hn::Load(Ints(), kLaneBits));
  return hn::Or(nibbles(low, i), hn::IfThenElseZero(is_set, hn::Set(Ints(), 16)));
}

HWY_INLINE IntVector minus(IntVector values, int bias) {
  return hn::Sub(values, hn::Set(Ints(), bias));
}

HWY_INLINE IntVector look_up(const Table& table, IntVector indices) {
#if HWY_TARGET == HWY_SCALAR
  return hn::Set(Ints(), table[hn::GetLane(indices)]);
#else
  // The value lands in each lane's top byte, from where a shift extends its sign.
  const auto values = hn::LoadDup128(hn::Repartition<std::int8_t, Ints>(), table.data());
  return hn::ShiftRight<24>(hn::TableLookupBytes(values, hn::ShiftLeft<24>(indices)));
#endif
}

HWY_INLINE IntVector signed_bytes(const void* at, std::size_t i) {
  const hn::Rebind<std::int8_t, Ints> d;
  return hn::PromoteTo(Ints(), hn::LoadU(d, static_cast<const std::int8_t*>(at) + i));
}

/// out[i] = scale * integers(i), for i below kCount.
template <std::size_t kCount, typename Integers>
HWY_INLINE void scaled(float* out, float scale, const Integers& integers) {
  const Floats d;
  for (std::size_t i = 0; i < kCount; i += hn::Lanes(d)) {
    hn::StoreU(hn::Mul(hn::Set(d, scale), hn::ConvertTo(d, integers(i))), d, out + i);
  }
}

/// out[i] = scale * integers(i) + offset.
template <std::size_t kCount, typename Integers>
HWY_INLINE void scaled(float* out, float scale, float offset, const Integers& integers) {
  const Floats d;
  for (std::size_t i = 0; i < kCount; i += hn::Lanes(d)) {
    const auto product = hn::Mul(hn::Set(d, scale), hn::ConvertTo(d, integers(i)));
    hn::StoreU(hn::Add(product, hn::Set(d, offset)), d, out + i);
  }
}

// f16 scale | 16 bytes of nibbles
HWY_INLINE void q4_0(Block in, float* out) {
  scaled<32>(out, half(in), [=](std::size_t i) HWY_ATTR { return minus(nibbles(in + 2, i), 8); });
}

// f16 scale | f16 offset | 16 bytes of nibbles
HWY_INLINE void q4_1(Block in, float* out) {
  scaled<32>(out, half(in), half(in + 2),
             [=](std::size_t i) HWY_ATTR { return nibbles(in + 4, i); });
}

// f16 scale | 32 fifth bits | 16 bytes of nibbles
HWY_INLINE void q5_0(Block in, float* out) {
  scaled<32>(out, half(in),
             [=](std::size_t i) HWY_ATTR { return minus(five_bits(in + 2, in + 6, i), 16); });
}

// f16 scale | f16 offset | 32 fifth bits | 16 bytes of nibbles
HWY_INLINE void q5_1(Block in, float* out) {
  scaled<32>(out, half(in), half(in + 2),
             [=](std::size_t i) HWY_ATTR { return five_bits(in + 4, in + 8, i); });
}

// f16 scale | 32 signed bytes
HWY_INLINE void q8_0(Block in, float* out) {
  scaled<32>(out, half(in), [=](std::size_t i) HWY_ATTR { return signed_bytes(in + 2, i); });
}

// f16 scale | 16 bytes of indices
HWY_INLINE void iq4_nl(Block in, float* out) {
  scaled<32>(out, half(in),
             [=](std::size_t i) HWY_ATTR { return look_up(kNonLinear, nibbles(in + 2, i)); });
}

// exponent | 16 bytes of E2M1
HWY_INLINE void mxfp4(Block in, float* out) {
  // Half of 2^(exponent - 127), to suit the table. The two smallest are subnormal.
  const std::uint32_t exponent = in[0];
  const std::uint32_t bits = exponent < 2 ? 0x200000U << exponent : (exponent - 1) << 23;
  scaled<32>(out, std::bit_cast<float>(bits),
             [=](std::size_t i) HWY_ATTR { return look_up(kDoubledFp4, nibbles(in + 1, i)); });
}

/// Two bits for the elements from `i` in one of 16 groups. Each 32 bytes hold 128 elements.
HWY_INLINE IntVector two_bits(Block at, int group, std::size_t i) {
  return field(at + group / 8 * 32 + group % 2 * 16 + i, group / 2 % 4 * 2, 2);
}

// 16 x (4-bit scale, 4-bit minimum) | 64 bytes of 2 bits | f16 scale | f16 scale of the minimums
HWY_INLINE void q2_k(Block in, float* out) {
  const float scale = half(in + 80);
  const float minimum = half(in + 82);
  for (int g = 0; g < 16; ++g) {
    scaled<16>(out + 16 * g, scale * (in[g] & 15), -(minimum * (in[g] >> 4)),
               [=](std::size_t i) HWY_ATTR { return two_bits(in + 16, g, i); });
  }
}

// 32 bytes of third bits | 64 bytes of 2 bits | 16 x 6-bit scale | f16 scale
HWY_INLINE void q3_k(Block in, float* out) {
  const float scale = half(in + 108);
  for (int g = 0; g < 16; ++g) {
    const int low = in[96 + g % 8] >> (g / 8 * 4) & 15;
    const int high = in[104 + g % 4] >> (g / 4 * 2) & 3;
    scaled<16>(out + 16 * g, scale * ((low | high << 4) - 32), [=](std::size_t i) HWY_ATTR {
      const auto third = hn::ShiftLeft<2>(field(in + g % 2 * 16 + i, g / 2, 1));
      return minus(hn::Or(two_bits(in + 32, g, i), third), 4);
    });
  }
}

// f16 scale | f16 scale of the minimums | 8 x (6-bit scale, 6-bit minimum) |
// 32 bytes of fifth bits, in Q5_K only | 128 bytes of nibbles
template <bool kFifthBit>
HWY_INLINE void q4_k_or_q5_k(Block in, float* out) {
  const float scale = half(in);
  const float minimum = half(in + 2);
  const Block six = in + 4;
  const Block low = in + (kFifthBit ? 48 : 16);
  for (int g = 0; g < 8; ++g) {
    // The last four groups borrow the two spare bits of the bytes of the first four.
    const int s = g < 4 ? six[g] & 63 : (six[g + 4] & 15) | (six[g - 4] >> 6) << 4;
    const int m = g < 4 ? six[g + 4] & 63 : six[g + 4] >> 4 | (six[g] >> 6) << 4;
    scaled<32>(out + 32 * g, scale * s, -(minimum * m), [=](std::size_t i) HWY_ATTR {
      const auto four = field(low + g / 2 * 32 + i, g % 2 * 4, 4);
      return kFifthBit ? hn::Or(four, hn::ShiftLeft<4>(field(in + 16 + i, g, 1))) : four;
    });
  }
}

// 128 bytes of nibbles | 64 bytes of the top 2 bits | 16 signed scales | f16 scale
HWY_INLINE void q6_k(Block in, float* out) {
  const float scale = half(in + 208);
  for (int g = 0; g < 16; ++g) {
    scaled<16>(out + 16 * g, scale * word<std::int8_t>(in + 192 + g), [=](std::size_t i) HWY_ATTR {
      const auto four = field(in + g / 8 * 64 + g % 4 * 16 + i, g / 4 % 2 * 4, 4);
      return minus(hn::Or(four, hn::ShiftLeft<4>(two_bits(in + 128, g, i))), 32);
    });
  }
}

// f16 scale | the top 2 bits of 8 scales | their low nibbles | 8 x 16 bytes of indices
HWY_INLINE void iq4_xs(Block in, float* out) {
  const float scale = half(in);
  for (int g = 0; g < 8; ++g) {
    const int low = in[4 + g / 2] >> (g % 2 * 4) & 15;
    const int high = word<std::uint16_t>(in + 2) >> (2 * g) & 3;
    scaled<32>(out + 32 * g, scale * ((low | high << 4) - 32), [=](std::size_t i) HWY_ATTR {
      return look_up(kNonLinear, nibbles(in + 8 + 16 * g, i));
    });
  }
}

// 64 bytes of 2 bits | f16 scale
HWY_INLINE void tq2_0(Block in, float* out) {
  const float scale = half(in + 64);
  for (int g = 0; g < 16; ++g) {
    scaled<16>(out + 16 * g, scale,
               [=](std::size_t i) HWY_ATTR { return minus(two_bits(in, g, i), 1); });
  }
}

/// The first digit, less one, of bytes that are fractions of 256 in base 3, after they have been
/// multiplied by `power` of 3 to bring a later digit to the front.
HWY_INLINE IntVector trits(Block at, IntVector power) {
  const auto rest = hn::And(hn::Mul(field(at, 0, 8), power), hn::Set(Ints(), 255));
  return minus(hn::ShiftRight<8>(hn::Add(rest, hn::Add(rest, rest))), 1);
}

// 32 bytes of five digits | 16 bytes of five digits | 4 bytes of four digits | f16 scale
HWY_INLINE void tq1_0(Block in, float* out) {
  const float scale = half(in + 52);
  for (int digit = 0, power = 1; digit < 5; ++digit, power *= 3) {
    const auto from = [=](Block at) {
      return [=](std::size_t i) HWY_ATTR { return trits(at + i, hn::Set(Ints(), power)); };
    };
    scaled<32>(out + 32 * digit, scale, from(in));
    scaled<16>(out + 160 + 16 * digit, scale, from(in + 32));
  }
  alignas(64) static constexpr std::int32_t kPowers[kGroup] = {1, 1, 1, 1, 3,  3,  3,  3,
                                                               9, 9, 9, 9, 27, 27, 27, 27};
  std::array<std::uint32_t, 4> last;
  last.fill(word<std::uint32_t>(in + 48));
  scaled<16>(out + 240, scale, [&](std::size_t i) HWY_ATTR {
    return trits(reinterpret_cast<Block>(last.data()) + i, hn::Load(Ints(), kPowers + i));
  });
}

/// Half of an E4M3 with no sign, to suit kDoubledFp4. Its NaN counts as zero.
HWY_INLINE float halved_e4m3(std::uint32_t bits) {
  const std::uint32_t magnitude = bits == 0x7f ? 0 : bits & 0x7f;
  return magnitude < 8 ? static_cast<float>(magnitude) * 0x1p-10F
                       : std::bit_cast<float>((magnitude << 20) + ((127U - 7 - 1) << 23));
}

// 4 E4M3 scales | 4 x 8 bytes of E2M1, each with all its low nibbles before its high ones
HWY_INLINE void nvfp4(Block in, float* out) {
  alignas(64) static constexpr std::int32_t kIsHigh[kGroup] = {0, 0, 0, 0, 0, 0, 0, 0,
                                                               1, 1, 1, 1, 1, 1, 1, 1};
  for (int g = 0; g < 4; ++g) {
    std::array<std::uint64_t, 2> twice;
    twice.fill(word<std::uint64_t>(in + 4 + 8 * g));
    scaled<16>(out + 16 * g, halved_e4m3(in[g]), [&](std::size_t i) HWY_ATTR {
      const Block at = reinterpret_cast<Block>(twice.data()) + i;
      const auto is_low = hn::Eq(hn::Load(Ints(), kIsHigh + i), hn::Zero(Ints()));
      return look_up(kDoubledFp4, hn::IfThenElse(is_low, field(at, 0, 4), field(at, 4, 4)));
    });
  }
}

/// Eight signed bytes. The IQ1, IQ2 and IQ3 types take their integers from codebooks, in such rows.
using Row = std::uint64_t;
constexpr Row kOnes = 0x0101010101010101;

/// For each byte, a row with its bits as ones and zeros.
constexpr auto kSpread = [] {
  std::array<Row, 256> rows{};
  for (Row bits = 0; bits < 256; ++bits) {
    for (int i = 0; i < 8; ++i) rows[bits] |= (bits >> i & 1) << (8 * i);
  }
  return rows;
}();

/// Seven sign bits, with the eighth that makes their count even.
constexpr auto kEvenSigns = [] {
  std::array<std::uint8_t, 128> signs{};
  for (unsigned bits = 0; bits < 128; ++bits) signs[bits] = bits | std::popcount(bits) % 2 << 7;
  return signs;
}();

/// Negates the elements whose bit is set. None of them is zero, so nothing carries.
HWY_INLINE Row with_signs(Row row, std::uint8_t signs) {
  return (row ^ (kSpread[signs] * 0xff)) + kSpread[signs];
}

HWY_INLINE Row joined(std::uint32_t first, std::uint32_t second) {
  return first | Row{second} << 32;
}

/// 256 elements: row(r) gives each eight, and scale(g) the scale of each kCount.
template <std::size_t kCount, typename Rows, typename Scales>
HWY_INLINE void from_rows(float* out, const Rows& row, const Scales& scale) {
  // All are stored before any is loaded: a load that spans two fresh stores must wait for them.
  std::array<Row, 32> rows;
#pragma GCC unroll 32
  for (int r = 0; r < 32; ++r) rows[r] = row(r);
  for (int g = 0; g < static_cast<int>(256 / kCount); ++g) {
    scaled<kCount>(out + kCount * g, scale(g), [&](std::size_t i) HWY_ATTR {
      return signed_bytes(rows.data(), kCount * g + i);
    });
  }
}

/// 1, 3, 5 and so on, from nibble `n` of those at `at`.
HWY_INLINE float odd(Block at, int n) {
  return static_cast<float>(2 * (at[n / 2] >> (n % 2 * 4) & 15) + 1);
}

/// The signs of one of the four rows that share the word at `at`, whose top nibble is their scale.
HWY_INLINE std::uint8_t signs_in_word(Block at, int row) {
  return kEvenSigns[word<std::uint32_t>(at) >> (7 * (row % 4)) & 127];
}

// f16 scale | 8 x (4 row numbers | a word of signs and scale)
HWY_INLINE void iq2_xxs(Block in, float* out) {
  const float scale = half(in) / 8;
  from_rows<32>(
      out,
      [=](int r) HWY_ATTR {
        const Block group = in + 2 + r / 4 * 8;
        return with_signs(kIq2Xxs[group[r % 4]], signs_in_word(group + 4, r));
      },
      [=](int g) HWY_ATTR { return scale * odd(in + 6 + 8 * g, 7); });
}

// f16 scale | 32 x (9-bit row number, 7 signs) | 16 x 4-bit scale
HWY_INLINE void iq2_xs(Block in, float* out) {
  const float scale = half(in) / 8;
  from_rows<16>(
      out,
      [=](int r) HWY_ATTR {
        const auto bits = word<std::uint16_t>(in + 2 + 2 * r);
        return with_signs(kIq2Xs[bits & 511], kEvenSigns[bits >> 9]);
      },
      [=](int g) HWY_ATTR { return scale * odd(in + 66, g); });
}

// f16 scale | 32 row numbers | 32 bytes of signs | the numbers' top 2 bits | 16 x 4-bit scale
HWY_INLINE void iq2_s(Block in, float* out) {
  const float scale = half(in) / 8;
  from_rows<16>(
      out,
      [=](int r) HWY_ATTR {
        const int high = in[66 + r / 4] >> (r % 4 * 2) & 3;
        return with_signs(kIq2S[in[2 + r] | high << 8], in[34 + r]);
      },
      [=](int g) HWY_ATTR { return scale * odd(in + 74, g); });
}

// f16 scale | 64 numbers of half rows | 8 words of signs and scale
HWY_INLINE void iq3_xxs(Block in, float* out) {
  const float scale = half(in) / 4;
  from_rows<32>(
      out,
      [=](int r) HWY_ATTR {
        return with_signs(joined(kIq3Xxs[in[2 + 2 * r]], kIq3Xxs[in[3 + 2 * r]]),
                          signs_in_word(in + 66 + r / 4 * 4, r));
      },
      [=](int g) HWY_ATTR { return scale * odd(in + 66 + 4 * g, 7); });
}

// f16 scale | 64 numbers of half rows | their ninth bits | 32 bytes of signs | 8 x 4-bit scale
HWY_INLINE void iq3_s(Block in, float* out) {
  const float scale = half(in);
  const auto part = [=](int n) { return kIq3S[in[2 + n] | (in[66 + n / 8] >> (n % 8) & 1) << 8]; };
  from_rows<32>(
      out,
      [=](int r) HWY_ATTR { return with_signs(joined(part(2 * r), part(2 * r + 1)), in[74 + r]); },
      [=](int g) HWY_ATTR { return scale * odd(in + 106, g); });
}

/// A row of -1, 0 and 1, moved up or down by an eighth, in eighths.
HWY_INLINE Row eighths(int number, bool is_down) {
  // Each element is worked on as a number below 128, so that none touches its neighbour.
  const Row from_zero = ((kIq1S[number] & (3 * kOnes)) + kOnes) & (3 * kOnes);
  return (8 * from_zero + (is_down ? 128 - 9 : 128 - 7) * kOnes) ^ (128 * kOnes);
}

// f16 scale | 32 row numbers | 8 x (4 x the numbers' top 3 bits, 3-bit scale, direction)
HWY_INLINE void iq1_s(Block in, float* out) {
  const float scale = half(in) / 8;
  const auto group = [=](int g) { return word<std::uint16_t>(in + 34 + 2 * g); };
  from_rows<32>(
      out,
      [=](int r) HWY_ATTR {
        return eighths(in[2 + r] | (group(r / 4) >> (r % 4 * 3) & 7) << 8, group(r / 4) >> 15);
      },
      [=](int g) HWY_ATTR { return scale * (2 * (group(g) >> 12 & 7) + 1); });
}

// 32 row numbers | 32 x (the number's top 3 bits, direction) |
// 4 x (4 x 3-bit scale, a nibble of the f16 scale)
HWY_INLINE void iq1_m(Block in, float* out) {
  const std::array<std::uint8_t, 2> bits{static_cast<std::uint8_t>(in[49] >> 4 | (in[51] & 0xf0)),
                                         static_cast<std::uint8_t>(in[53] >> 4 | (in[55] & 0xf0))};
  const float scale = half(bits.data()) / 8;
  from_rows<16>(
      out,
      [=](int r) HWY_ATTR {
        const int high = in[32 + r / 2] >> (r % 2 * 4);
        return eighths(in[r] | (high & 7) << 8, high & 8);
      },
      [=](int g) HWY_ATTR {
        return scale * (2 * (word<std::uint16_t>(in + 48 + g / 4 * 2) >> (g % 4 * 3) & 7) + 1);
      });
}

template <DType dtype, void (*kDecodeBlock)(Block, float*)>
void decode(const std::byte* HWY_RESTRICT in, std::size_t count, float* HWY_RESTRICT out) {
  const DTypeInfo type = info(dtype);
  for (std::size_t done = 0; done < count; done += type.block_length, in += type.block_bytes) {
    kDecodeBlock(reinterpret_cast<Block>(in), out + done);
  }
}

}  // namespace

Decoder find_block_decoder(DType dtype) {
  switch (dtype) {
    case DType::q4_0: return decode<DType::q4_0, q4_0>;
    case DType::q4_1: return decode<DType::q4_1, q4_1>;
    case DType::q5_0: return decode<DType::q5_0, q5_0>;
    case DType::q5_1: return decode<DType::q5_1, q5_1>;
    case DType::q8_0: return decode<DType::q8_0, q8_0>;
    case DType::q2_k: return decode<DType::q2_k, q2_k>;
    case DType::q3_k: return decode<DType::q3_k, q3_k>;
    case DType::q4_k: return decode<DType::q4_k, q4_k_or_q5_k<false>>;
    case DType::q5_k: return decode<DType::q5_k, q4_k_or_q5_k<true>>;
    case DType::q6_k: return decode<DType::q6_k, q6_k>;
    case DType::iq1_s: return decode<DType::iq1_s, iq1_s>;
    case DType::iq1_m: return decode<DType::iq1_m, iq1_m>;
    case DType::iq2_xxs: return decode<DType::iq2_xxs, iq2_xxs>;
    case DType::iq2_xs: return decode<DType::iq2_xs, iq2_xs>;
    case DType::iq2_s: return decode<DType::iq2_s, iq2_s>;
    case DType::iq3_xxs: return decode<DType::iq3_xxs, iq3_xxs>;
    case DType::iq3_s: return decode<DType::iq3_s, iq3_s>;
    case DType::iq4_nl: return decode<DType::iq4_nl, iq4_nl>;
    case DType::iq4_xs: return decode<DType::iq4_xs, iq4_xs>;
    case DType::tq1_0: return decode<DType::tq1_0, tq1_0>;
    case DType::tq2_0: return decode<DType::tq2_0, tq2_0>;
    case DType::mxfp4: return decode<DType::mxfp4, mxfp4>;
    case DType::nvfp4: return decode<DType::nvfp4, nvfp4>;
    default: return nullptr;
  }
}

}  // namespace tensord::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tensord {

HWY_EXPORT(find_block_decoder);

Decoder block_decoder(DType dtype) { return HWY_DYNAMIC_DISPATCH(find_block_decoder)(dtype); }

}  // namespace tensord
#endif
