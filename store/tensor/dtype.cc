#include "tensord/dtype.h"

#include <algorithm>
#include <array>

#include "store/base/fail.h"
#include "store/base/text.h"

namespace tensord {
namespace {

using enum DTypeKind;

// In the order of DType.
constexpr auto kTypes = std::to_array<DTypeInfo>({
    {"bool", boolean, 1, 1},         {"u8", integer, 1, 1},
    {"u16", integer, 1, 2},          {"u32", integer, 1, 4},
    {"u64", integer, 1, 8},          {"i8", integer, 1, 1},
    {"i16", integer, 1, 2},          {"i32", integer, 1, 4},
    {"i64", integer, 1, 8},          {"f16", floating, 1, 2},
    {"bf16", floating, 1, 2},        {"f32", floating, 1, 4},
    {"f64", floating, 1, 8},         {"f8_e4m3", floating, 1, 1},
    {"f8_e5m2", floating, 1, 1},     {"f8_e4m3fnuz", floating, 1, 1},
    {"f8_e5m2fnuz", floating, 1, 1}, {"f8_e8m0", floating, 1, 1},
    {"f6_e2m3", floating, 4, 3},     {"f6_e3m2", floating, 4, 3},
    {"f4", floating, 2, 1},          {"c32", complex, 1, 4},
    {"c64", complex, 1, 8},          {"c128", complex, 1, 16},
    {"qint8", quantised, 1, 1},      {"quint8", quantised, 1, 1},
    {"qint32", quantised, 1, 4},     {"q4_0", quantised, 32, 18},
    {"q4_1", quantised, 32, 20},     {"q5_0", quantised, 32, 22},
    {"q5_1", quantised, 32, 24},     {"q8_0", quantised, 32, 34},
    {"q8_1", quantised, 32, 36},     {"q1_0", quantised, 128, 18},
    {"q2_0", quantised, 64, 18},     {"q2_k", quantised, 256, 84},
    {"q3_k", quantised, 256, 110},   {"q4_k", quantised, 256, 144},
    {"q5_k", quantised, 256, 176},   {"q6_k", quantised, 256, 210},
    {"q8_k", quantised, 256, 292},   {"iq1_s", quantised, 256, 50},
    {"iq1_m", quantised, 256, 56},   {"iq2_xxs", quantised, 256, 66},
    {"iq2_xs", quantised, 256, 74},  {"iq2_s", quantised, 256, 82},
    {"iq3_xxs", quantised, 256, 98}, {"iq3_s", quantised, 256, 110},
    {"iq4_nl", quantised, 32, 18},   {"iq4_xs", quantised, 256, 136},
    {"tq1_0", quantised, 256, 54},   {"tq2_0", quantised, 256, 66},
    {"mxfp4", quantised, 32, 17},    {"nvfp4", quantised, 64, 36},
    {"f8_e5m3fnu", floating, 1, 1},  {"bc32", complex, 1, 4},
});
static_assert(kTypes.size() == static_cast<std::size_t>(DType::bc32) + 1);

constexpr auto kSynonyms = std::to_array<std::pair<std::string_view, DType>>({
    {"float32", DType::f32},
    {"fp32", DType::f32},
    {"float16", DType::f16},
    {"fp16", DType::f16},
    {"bfloat16", DType::bf16},
});

}  // namespace

const DTypeInfo& info(DType dtype) { return kTypes[static_cast<std::size_t>(dtype)]; }

DType parse_dtype(std::string_view name) {
  const std::string word = lower_case(name);
  if (const auto* type = std::ranges::find(kTypes, word, &DTypeInfo::name); type != kTypes.end()) {
    return static_cast<DType>(type - kTypes.begin());
  }
  for (const auto& [synonym, dtype] : kSynonyms) {
    if (word == synonym) return dtype;
  }
  fail(ErrorCode::invalid_argument, "unknown dtype {}. A request can ask for f32, f16 or bf16.",
       quote(name));
}

std::int64_t element_count(const Shape& shape) {
  // The widest element has 16 bytes, so below this bound no size in bytes overflows.
  constexpr std::int64_t kMost = std::int64_t{1} << 58;
  std::int64_t product = 1;
  bool empty = false;
  for (const std::int64_t size : shape) {
    empty |= size == 0;
    if (size < 0 || __builtin_mul_overflow(product, std::max<std::int64_t>(size, 1), &product) ||
        product > kMost) {
      fail(ErrorCode::invalid_argument, "the shape {} is negative or too large", shape_text(shape));
    }
  }
  return empty ? 0 : product;
}

}  // namespace tensord
