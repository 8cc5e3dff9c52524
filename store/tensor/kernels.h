// The vector kernels behind convert(), each compiled for every Highway target.
#pragma once

#include <cstddef>

#include "tensord/dtype.h"

namespace tensord {

/// Widens `count` elements, which make whole blocks. `in` may be misaligned.
using Decoder = void (*)(const std::byte* in, std::size_t count, float* out);

/// Narrows `count` elements. `out` may be misaligned.
using Encoder = void (*)(const float* in, std::size_t count, std::byte* out);

/// The kernel for this processor, or null if there is none for `dtype`.
Decoder element_decoder(DType dtype);
Encoder element_encoder(DType dtype);

}  // namespace tensord
