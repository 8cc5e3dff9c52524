// How names, sizes and shapes appear in messages.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "tensord/dtype.h"

namespace tensord {

bool is_utf8(std::string_view text);

/// `text` itself if it is UTF-8, else with every byte past ASCII written as \xNN.
std::string as_utf8(std::string_view text);

/// as_utf8, with control characters escaped too: safe in a terminal or a line of a log.
std::string printable(std::string_view text);

/// printable, in double quotes, with the middle of a very long text left out.
std::string quote(std::string_view text);

std::string lower_case(std::string_view text);

/// `text` without a leading byte-order mark and without white space at either end.
std::string_view trim(std::string_view text);

/// Whether `name` matches a shell pattern, in which `*` matches dots too.
bool matches(const std::string& glob, const std::string& name);

/// "1.50 GiB"
std::string human_bytes(std::uint64_t bytes);

/// "4,831,838,208"
std::string with_commas(std::uint64_t number);

/// "[576, 1536]"
std::string shape_text(const Shape& shape);

}  // namespace tensord
