// The one routine that turns stored elements into a result, for every transport.
#pragma once

#include <cstddef>
#include <cstdint>

#include "store/base/extent.h"
#include "store/format/index.h"
#include "store/plan/plan.h"

namespace tensord {

/// Writes the elements of `part` to `out`, little-endian and row-major, in the plan's dtype.
/// `file` is the file that holds the plan's entry.
void fill(const Part& part, Bytes file, std::byte* out);

/// From the first byte to the last that fill() reads. Empty if an unpacker supplies them.
Extent source_extent(const Part& part);

}  // namespace tensord
