// Each kernel on each Highway target, against arithmetic that shares nothing with it.
#include <doctest/doctest.h>
#include <hwy/targets.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>
#include <random>
#include <span>

#include "store/tensor/convert.h"
#include "store/tensor/scale.h"
#include "store/tensor/transpose.h"

namespace tensord::test {
namespace {

/// A format with a sign, then exponent and mantissa bits, and IEEE's infinities and NaNs.
struct Ieee {
  DType dtype;
  int exponent_bits;
  int mantissa_bits;

  int infinity() const { return ((1 << exponent_bits) - 1) << mantissa_bits; }
  int sign() const { return 1 << (exponent_bits + mantissa_bits); }

  /// The magnitude, with infinity's pattern read as the next power of two.
  double magnitude(int bits) const {
    const int exponent = (bits & (sign() - 1)) >> mantissa_bits;
    const double fraction = (bits & ((1 << mantissa_bits) - 1)) / std::pow(2.0, mantissa_bits);
    const int bias = (1 << (exponent_bits - 1)) - 1;
    return (exponent == 0 ? fraction : 1 + fraction) * std::pow(2.0, std::max(exponent, 1) - bias);
  }

  float value(int bits) const {
    const int rest = bits & (sign() - 1);
    const double size = rest > infinity() ? NAN : rest == infinity() ? INFINITY : magnitude(bits);
    return static_cast<float>(bits == rest ? size : -size);
  }
};

constexpr Ieee kHalf{DType::f16, 5, 10};
constexpr Ieee kBrain{DType::bf16, 8, 7};

/// Converts from and to odd addresses too, and checks that it makes no difference.
template <typename Out, typename In>
std::vector<Out> cast(DType from, const std::vector<In>& in, DType to, std::size_t count = 0) {
  count = count == 0 ? in.size() : count;
  std::vector<Out> out(count);
  convert(from, reinterpret_cast<const std::byte*>(in.data()), to,
          reinterpret_cast<std::byte*>(out.data()), count);
  std::vector<std::byte> odd_in(in.size() * sizeof(In) + 1);
  std::vector<std::byte> odd_out(count * sizeof(Out) + 1);
  std::memcpy(&odd_in[1], in.data(), odd_in.size() - 1);
  convert(from, &odd_in[1], to, &odd_out[1], count);
  CHECK(std::ranges::equal(std::span(odd_out).subspan(1), std::as_bytes(std::span(out))));
  return out;
}

bool same(float a, float b) {
  return std::isnan(a) ? std::isnan(b)
                       : std::bit_cast<std::uint32_t>(a) == std::bit_cast<std::uint32_t>(b);
}

template <typename Check>
void on_every_target(const Check& check) {
  for (const std::int64_t target : hwy::SupportedAndGeneratedTargets()) {
    hwy::SetSupportedTargetsForTest(target);
    INFO(std::string(hwy::TargetName(target)));
    check();
  }
  hwy::SetSupportedTargetsForTest(0);
}

}  // namespace

TEST_CASE("all 65,536 patterns of f16 and bf16 widen exactly") {
  std::vector<std::uint16_t> patterns(65536 + 13);  // The last few take the scalar tail.
  for (std::size_t i = 0; i < patterns.size(); ++i) patterns[i] = i < 65536 ? i : i * 5039;
  for (const Ieee& format : {kHalf, kBrain}) {
    on_every_target([&] {
      const auto wide = cast<float>(format.dtype, patterns, DType::f32);
      int wrong = 0;
      for (std::size_t i = 0; i < wide.size(); ++i)
        wrong += !same(wide[i], format.value(patterns[i]));
      CHECK(wrong == 0);
    });
  }
}

TEST_CASE("narrowing rounds to nearest even, at and beside every boundary") {
  for (const Ieee& format : {kHalf, kBrain}) {
    std::vector<float> values;
    std::vector<std::uint16_t> wanted;
    const auto add = [&](float value, int bits) {
      values.insert(values.end(), {value, -value});
      wanted.insert(wanted.end(), {std::uint16_t(bits), std::uint16_t(bits | format.sign())});
    };
    for (int bits = 0; bits < format.infinity(); ++bits) {
      const auto middle =
          static_cast<float>((format.magnitude(bits) + format.magnitude(bits + 1)) / 2);
      add(format.value(bits), bits);
      add(std::nextafter(middle, 0.0F), bits);
      add(middle, bits + bits % 2);
      add(std::nextafter(middle, INFINITY), bits + 1);
    }
    add(INFINITY, format.infinity());
    add(std::nextafter(INFINITY, 0.0F), format.infinity());
    const std::vector<std::uint32_t> nans{0x7f800001, 0x7fc00000, 0xffffffff, 0x7fffffff};
    on_every_target([&] {
      CHECK((cast<std::uint16_t>(DType::f32, values, format.dtype) == wanted));
      std::vector<std::uint32_t> many(67);
      for (std::size_t i = 0; i < many.size(); ++i) many[i] = nans[i % nans.size()];
      CHECK(std::ranges::all_of(cast<std::uint16_t>(DType::f32, many, format.dtype),
                                [&](int bits) { return std::isnan(format.value(bits)); }));
    });
  }
}

TEST_CASE("the 8-bit and 4-bit floats widen to their published values") {
  std::vector<std::uint8_t> bytes(256);
  for (int i = 0; i < 256; ++i) bytes[i] = i;
  on_every_target([&] {
    const auto all = [&](DType dtype) { return cast<float>(dtype, bytes, DType::f32); };
    const auto e5m2 = all(DType::f8_e5m2);
    CHECK(std::ranges::all_of(bytes,
                              [&](int bits) { return same(e5m2[bits], kHalf.value(bits << 8)); }));
    const auto e4m3 = all(DType::f8_e4m3);
    CHECK((e4m3[1] == 0x1p-9F && e4m3[0x38] == 1 && e4m3[0x7e] == 448 && e4m3[0xfe] == -448));
    CHECK((std::isnan(e4m3[0x7f]) && std::isnan(e4m3[0xff]) && same(e4m3[0x80], -0.0F)));
    for (int bits = 0; bits < 0x78; ++bits) {
      CHECK((e4m3[bits] == Ieee{DType::f8_e4m3, 4, 3}.value(bits) &&
             same(e4m3[bits + 128], -e4m3[bits])));
    }
    const auto e4m3fnuz = all(DType::f8_e4m3fnuz);
    CHECK((e4m3fnuz[1] == 0x1p-10F && e4m3fnuz[0x7f] == 240 && std::isnan(e4m3fnuz[0x80])));
    const auto e5m2fnuz = all(DType::f8_e5m2fnuz);
    CHECK((e5m2fnuz[1] == 0x1p-17F && e5m2fnuz[0xff] == -57344 && std::isnan(e5m2fnuz[0x80])));
    const auto e8m0 = all(DType::f8_e8m0);
    CHECK(
        (e8m0[0] == 0x1p-127F && e8m0[127] == 1 && e8m0[254] == 0x1p127F && std::isnan(e8m0[255])));
    const std::vector<std::uint8_t> nibbles{0x10, 0x32, 0x54, 0xf6};
    CHECK(cast<float>(DType::f4, nibbles, DType::f32, 8) ==
          std::vector<float>{0, 0.5, 1, 1.5, 2, 3, 4, -6});
  });
}

TEST_CASE("every packed code gives its level, less its zero and times its scale") {
  std::vector<std::uint8_t> bytes(256 + 5);
  std::iota(bytes.begin(), bytes.end(), 0);
  for (const auto& kind : {std::pair(2, false), {4, false}, {4, true}, {8, false}}) {
    const int bits = kind.first;
    std::vector<float> levels(1 << bits);
    std::iota(levels.begin(), levels.end(), -2.5F);
    std::vector<float> wanted;
    for (const std::uint8_t byte : bytes) {
      for (int at = 0; at < 8; at += bits)
        wanted.push_back(levels[(byte >> (kind.second ? 4 - at : at)) % levels.size()]);
    }
    // Blocks of 41 start at odd places and at even ones.
    std::vector<float> scales(wanted.size() / 41 + 2);
    std::iota(scales.begin(), scales.end(), 0.3F);
    const RowCodes codes{RowCodes::Kind::packed,
                         std::as_bytes(std::span(bytes)).data(),
                         1,
                         bits,
                         0,
                         levels.data(),
                         kind.second};
    wanted.erase(wanted.begin());
    for (std::size_t i = 0; i < wanted.size(); ++i)
      wanted[i] = (wanted[i] - scales[(i + 7) / 41]) * scales[(i + 7) / 41];
    on_every_target([&] {
      const auto decoded = [&]<typename T>(DType dtype, T /*type*/) {
        std::vector<T> got(wanted.size());
        decode_row(codes, got.size(), {scales.data(), scales.data(), 41, 7}, dtype,
                   reinterpret_cast<std::byte*>(got.data()));
        return got;
      };
      CHECK((decoded(DType::f32, 0.0F) == wanted));
      for (const DType half : {DType::f16, DType::bf16}) {
        CHECK((decoded(half, std::uint16_t{}) == cast<std::uint16_t>(DType::f32, wanted, half)));
      }
    });
  }
}

TEST_CASE("a matrix of any size is transposed, and nothing beside it is written") {
  std::mt19937 random(3);
  const auto check = [&]<typename T>(T /*type*/) {
    const std::int64_t rows = 1 + random() % 300;
    const std::int64_t columns = 1 + random() % 40;
    std::vector<T> in(rows * (columns + 3));
    std::iota(in.begin(), in.end(), 1);
    std::vector<T> wanted(columns * (rows + 5));
    for (std::int64_t i = 0; i < rows * columns; ++i) {
      wanted[i % columns * (rows + 5) + i / columns] =
          in[i / columns * (columns + 3) + i % columns];
    }
    on_every_target([&] {
      std::vector<T> got(wanted.size());
      transpose(sizeof(T), reinterpret_cast<std::byte*>(in.data()), rows, columns + 3, columns,
                reinterpret_cast<std::byte*>(got.data()), rows + 5);
      CHECK((got == wanted));
    });
  };
  for (int round = 0; round < 40; ++round)
    round % 2 == 0 ? check(std::uint16_t{}) : check(std::uint32_t{});
}

TEST_CASE("integers, bools and doubles cast as the language casts them") {
  std::mt19937_64 random(5);
  const auto check = [&]<typename T>(DType dtype, T /*type*/) {
    std::vector<T> in(1003);
    std::vector<float> wanted;
    for (T& value : in) {
      value = static_cast<T>(static_cast<std::int64_t>(random()) >> random() % 64);
      wanted.push_back(dtype == DType::boolean ? float(value != 0) : static_cast<float>(value));
    }
    on_every_target([&] { CHECK((cast<float>(dtype, in, DType::f32) == wanted)); });
  };
  check(DType::boolean, std::uint8_t{});
  check(DType::u8, std::uint8_t{});
  check(DType::u16, std::uint16_t{});
  check(DType::u32, std::uint32_t{});
  check(DType::u64, std::uint64_t{});
  check(DType::i8, std::int8_t{});
  check(DType::i16, std::int16_t{});
  check(DType::i32, std::int32_t{});
  check(DType::i64, std::int64_t{});
  check(DType::f64, double{});
}

}  // namespace tensord::test
