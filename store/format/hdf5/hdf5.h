#pragma once

#include "store/format/format.h"

namespace tensord {

struct ZipMember;

bool is_hdf5(Bytes bytes);
Contents read_hdf5(const Input& input, Siblings& siblings);

/// Reads an HDF5 file where it lies in an archive, stored or deflated.
Contents read_hdf5_member(const ZipMember& member);

}  // namespace tensord
