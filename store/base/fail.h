// Helpers for throwing Error, and for classifying one that was caught.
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

/// Whether an error comes of the moment, such as a lack of memory, and says nothing of the input.
inline bool is_circumstance(const Error& error) {
  return error.code() == ErrorCode::out_of_memory || error.code() == ErrorCode::limit ||
         error.code() == ErrorCode::cancelled || error.code() == ErrorCode::deadline_exceeded;
}

/// Whether a daemon has answered that it has no checkpoint of that name, so that another name or
/// another source is worth a try.
inline bool is_absent(const Error& error) {
  return error.code() == ErrorCode::checkpoint_not_found ||
         error.code() == ErrorCode::permission_denied;
}

/// Whether a daemon has answered that it does not have the version that was asked for.
inline bool is_gone(const Error& error) {
  return error.code() == ErrorCode::changed || is_absent(error);
}

}  // namespace tensord
