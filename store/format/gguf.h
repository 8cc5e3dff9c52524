#pragma once

#include "store/format/format.h"

namespace tensord {

bool is_gguf(Bytes bytes);

/// Any part of a split file stands for the whole.
Contents read_gguf(const Input& input, Siblings& siblings);

}  // namespace tensord
