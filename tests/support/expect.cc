#include "tests/support/expect.h"

#include <string>

namespace tensord::test {

void expect_error(const std::function<void()>& action, ErrorCode code, std::string_view words,
                  const char* file, int line) {
  std::string outcome = "no error";
  bool as_expected = false;
  try {
    action();
  } catch (const Error& error) {
    outcome = std::string(to_string(error.code())) + ": " + error.what();
    as_expected = error.code() == code && outcome.find(words) != std::string::npos;
  }
  INFO(std::string(file), ":", line, " wanted ", std::string(to_string(code)), " with \"",
       std::string(words), "\", got ", outcome);
  CHECK(as_expected);
}

}  // namespace tensord::test
