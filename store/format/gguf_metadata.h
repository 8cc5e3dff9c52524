#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "store/format/cursor.h"

namespace tensord {

/// Reads `count` key-value pairs. A string is given as it is, and any other value as JSON.
/// Once the text of a file's values passes a bound, an array is given as "<N items>".
std::map<std::string, std::string> read_gguf_metadata(Cursor& cursor, std::uint64_t count);

/// A length and a string, which must end within the limit on a header's size.
std::string_view read_gguf_string(Cursor& cursor);

}  // namespace tensord
