#pragma once

#include "store/format/region.h"

namespace tensord {

/// Decodes binary data that was stored as UTF-8 text with one character for each byte, as pickle's
/// protocols 1 and 2 do. It reads nothing yet, so the region's size is only an upper bound, and a
/// read past the true end throws.
Region latin1_bytes(const Region& utf8);

}  // namespace tensord
