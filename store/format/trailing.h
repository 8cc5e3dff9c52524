#pragma once

#include "store/format/region.h"

namespace tensord {

/// Lists `rest`, which follows all that a file's format describes, as skipped unless it is padding.
/// It may be a second object, saved to the same open file.
void skip_trailing(const Region& rest, Contents& contents);

}  // namespace tensord
