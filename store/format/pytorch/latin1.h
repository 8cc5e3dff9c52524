#pragma once

#include "store/format/region.h"

namespace tensord {

/// The bytes that `utf8` holds one to a character, which is how pickle's protocols 1 and 2 write
/// them. Reads nothing yet, so the size is only an upper bound, and a read past the end throws.
Region latin1_bytes(const Region& utf8);

}  // namespace tensord
