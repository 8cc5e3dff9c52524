#pragma once

#include <doctest/doctest.h>

#include <functional>
#include <string_view>

#include "tensord/error.h"

namespace tensord::test {

/// Checks that `action` throws an Error with `code`, and with `words` in its message.
void expect_error(const std::function<void()>& action, ErrorCode code, std::string_view words,
                  const char* file, int line);

}  // namespace tensord::test

#define CHECK_FAILS(expression, code, words)                                                  \
  tensord::test::expect_error([&] { (void)(expression); }, tensord::ErrorCode::code, (words), \
                              __FILE__, __LINE__)

/// Checks that a string contains another, and shows the first if it does not.
#define CHECK_SAYS(text, words) \
  CHECK(doctest::String(std::string(text).c_str()) == doctest::Contains(std::string(words).c_str()))
