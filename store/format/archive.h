// A zip archive is a PyTorch, Keras or NumPy checkpoint, by what it holds.
#pragma once

#include "store/format/format.h"

namespace tensord {

bool is_archive(Bytes bytes);
Contents read_archive(const Input& input, Siblings& siblings);

}  // namespace tensord
