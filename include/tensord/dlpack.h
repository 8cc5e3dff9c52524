#pragma once

#include <cstdint>
#include <optional>

#include "tensord/tensor.h"

struct DLManagedTensor;

namespace tensord {

/// DLPack's type code for `dtype`, if it has one. Packed and quantised dtypes have none.
TENSORD_API std::optional<std::uint8_t> dlpack_code(DType dtype);

/// Exports `tensor` without a copy. The memory lasts until the consumer calls the deleter.
/// This struct cannot say "read-only", so the consumer of such a tensor must know not to write.
TENSORD_API DLManagedTensor* to_dlpack(Tensor tensor);

}  // namespace tensord
