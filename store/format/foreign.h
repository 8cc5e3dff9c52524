#pragma once

#include "store/format/format.h"

namespace tensord {

/// Throws an error that says what a file is, given that it is in none of the formats served.
[[noreturn]] void refuse_foreign(const Input& input);

}  // namespace tensord
