#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "tensord/export.h"

namespace tensord {

/// Element types, spelled as safetensors, PyTorch and GGUF spell them.
enum class DType : std::uint8_t {
  // clang-format off
  boolean, u8, u16, u32, u64, i8, i16, i32, i64,
  f16, bf16, f32, f64,
  f8_e4m3, f8_e5m2, f8_e4m3fnuz, f8_e5m2fnuz, f8_e8m0, f6_e2m3, f6_e3m2, f4,
  c32, c64, c128,
  qint8, quint8, qint32,
  q4_0, q4_1, q5_0, q5_1, q8_0, q8_1, q1_0, q2_0,
  q2_k, q3_k, q4_k, q5_k, q6_k, q8_k,
  iq1_s, iq1_m, iq2_xxs, iq2_xs, iq2_s, iq3_xxs, iq3_s, iq4_nl, iq4_xs,
  tq1_0, tq2_0, mxfp4, nvfp4,
  f8_e5m3fnu, bc32,
  // clang-format on
};

enum class DTypeKind : std::uint8_t { boolean, integer, floating, complex, quantised };

/// Elements are stored in blocks of `block_length`, which is 1 for all but packed types.
struct DTypeInfo {
  std::string_view name;
  DTypeKind kind;
  std::int32_t block_length;
  std::int32_t block_bytes;
};

/// Dimensions, outermost first. A scalar has none.
using Shape = std::vector<std::int64_t>;

TENSORD_API const DTypeInfo& info(DType dtype);

inline std::string_view to_string(DType dtype) { return info(dtype).name; }

/// Reads "f32", "BF16", "float16" and so on. Throws on any other word.
TENSORD_API DType parse_dtype(std::string_view name);

/// The size of `elements` elements, which must make whole blocks.
inline std::uint64_t byte_size(DType dtype, std::int64_t elements) {
  const DTypeInfo& type = info(dtype);
  return static_cast<std::uint64_t>(elements / type.block_length) * type.block_bytes;
}

/// The product of the dimensions. Throws if one is negative or the product passes 2^58.
TENSORD_API std::int64_t element_count(const Shape& shape);

inline std::uint64_t byte_size(DType dtype, const Shape& shape) {
  return byte_size(dtype, element_count(shape));
}

}  // namespace tensord
