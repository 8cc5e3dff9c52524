#pragma once

#include "store/format/format.h"

namespace tensord {

class Zip;

bool is_npy(Bytes bytes);
Contents read_npy(const Input& input, Siblings& siblings);

/// Each member is a .npy file, and gives its name to the array.
Contents read_npz(const Zip& zip);

}  // namespace tensord
