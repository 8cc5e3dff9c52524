// Reads a plain tar archive, such as a .nemo file, as a folder whose files lie inside it.
#pragma once

#include "store/format/format.h"

namespace tensord {

bool is_tar(Bytes bytes);
Contents read_tar(const Input& input, Siblings& siblings);

}  // namespace tensord
