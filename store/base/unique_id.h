#pragma once

#include <cstdint>

namespace tensord {

/// A number that no other call returns, in this process or, all but surely, in any other.
std::uint64_t unique_id();

}  // namespace tensord
