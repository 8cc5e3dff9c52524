#pragma once

#include <cstddef>
#include <cstdint>

#include "tensord/dtype.h"

namespace tensord {

/// Whether convert() takes `from` to `to`: the same dtype, or a real one to f32, f16 or bf16.
bool can_convert(DType from, DType to);

/// Whether a batch casts it: integers, bools and complex numbers it leaves alone.
inline bool is_weight(DType dtype) {
  return info(dtype).kind == DTypeKind::floating || info(dtype).kind == DTypeKind::quantised;
}

/// Casts `count` little-endian elements, which make whole blocks, through f32 and
/// rounding to nearest even. Neither pointer needs any alignment.
void convert(DType from, const std::byte* in, DType to, std::byte* out, std::int64_t count);

}  // namespace tensord
