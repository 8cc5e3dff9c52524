// The part of fill() that reads one stored tensor, whatever its strides, byte order and dtype.
#pragma once

#include "store/base/extent.h"
#include "store/plan/plan.h"

namespace tensord {

/// `part` has no formula, and `file` holds its entry.
void fill_stored(const Part& part, Bytes file, std::byte* out);
void fill_stored(const Entry& entry, const Box& box, DType dtype, Bytes file, std::byte* out);

/// From the first byte to the last that fill_stored() reads. Empty if an unpacker supplies them.
Extent source_extent(const Part& part);

}  // namespace tensord
