#pragma once

#include <cstdint>

#include "store/format/region.h"

namespace tensord {

/// The `size` bytes that the raw deflate stream in `compressed` holds. Reads nothing yet.
/// Throws if no stream of that length could hold so many.
Region inflated(const Region& compressed, std::uint64_t size);

}  // namespace tensord
