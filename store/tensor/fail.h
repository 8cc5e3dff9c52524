#pragma once

#include <fmt/core.h>

#include <cerrno>
#include <string_view>

#include "tensord/error.h"

namespace tensord {

template <typename... Args>
[[noreturn]] void fail(ErrorCode code, fmt::format_string<Args...> format, Args&&... args) {
  throw Error(code, fmt::format(format, std::forward<Args>(args)...));
}

/// Throws "`what`: the system's words for `number`", under the code that suits the number.
[[noreturn]] void fail_system(std::string_view what, int number = errno);

/// The exception being handled, as an Error.
Error current_error();

/// The inverse of to_string. A word that it does not know is `internal`.
ErrorCode parse_error_code(std::string_view name);

}  // namespace tensord
