// Opens a zip archive, and decides from its members whether it is a PyTorch, Keras or NumPy
// checkpoint.
#pragma once

#include "store/format/format.h"

namespace tensord {

bool is_archive(Bytes bytes);
Contents read_archive(const Input& input, Siblings& siblings);

}  // namespace tensord
