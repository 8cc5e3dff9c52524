// How NumPy describes an array, in a .npy header and in a pickle alike.
#pragma once

#include <string_view>

#include "store/format/index.h"

namespace tensord {

/// An entry with the dtype and byte order of a descriptor such as "<f4", and with the strides of
/// its order. Throws, with a reason for `skipped`, if the elements are not numbers of a known type.
Entry numpy_entry(std::string_view descriptor, Shape shape, bool fortran_order);

}  // namespace tensord
