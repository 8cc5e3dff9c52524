#pragma once

#include "store/format/format.h"

namespace tensord {

bool is_safetensors(Bytes bytes);
Contents read_safetensors(const Input& input, Siblings& siblings);

/// The name that a safetensors header gives `dtype`, if the format has that dtype.
std::optional<std::string> safetensors_name(DType dtype);

}  // namespace tensord
