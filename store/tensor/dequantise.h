// The kernels for GGUF's block types, each compiled for every Highway target.
#pragma once

#include "store/tensor/kernels.h"

namespace tensord {

/// The kernel for this processor, or null if `dtype` is no block type that can be decoded.
Decoder block_decoder(DType dtype);

}  // namespace tensord
