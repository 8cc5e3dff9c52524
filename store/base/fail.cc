#include "store/base/fail.h"

#include <algorithm>
#include <array>
#include <system_error>

namespace tensord {
namespace {

constexpr auto kNames = std::to_array<std::string_view>(
    {"invalid_argument", "out_of_range", "checkpoint_not_found", "tensor_not_found",
     "bad_checkpoint", "unsupported", "changed", "io", "permission_denied", "unauthenticated",
     "out_of_memory", "limit", "unavailable", "deadline_exceeded", "cancelled", "internal"});
static_assert(kNames.size() == static_cast<std::size_t>(ErrorCode::internal) + 1);

}  // namespace

std::string_view to_string(ErrorCode code) { return kNames.at(static_cast<std::size_t>(code)); }

ErrorCode parse_error_code(std::string_view name) {
  const auto* found = std::ranges::find(kNames, name);
  return found == kNames.end() ? ErrorCode::internal
                               : static_cast<ErrorCode>(found - kNames.begin());
}

void fail_system(std::string_view what, int number) {
  const std::string cause = std::generic_category().message(number);
  switch (number) {
    case EMFILE:
    case ENFILE:
    case ETOOMANYREFS:
      fail(ErrorCode::limit, "{}: {}. Raise the limit on descriptors (ulimit -n).", what, cause);
    case ENOMEM: fail(ErrorCode::out_of_memory, "{}: {}", what, cause);
    case EACCES:
    case EPERM: fail(ErrorCode::permission_denied, "{}: {}", what, cause);
    default: fail(ErrorCode::io, "{}: {}", what, cause);
  }
}

Error current_error() {
  try {
    throw;
  } catch (const Error& error) {
    return error;
  } catch (const std::bad_alloc&) {
    return {ErrorCode::out_of_memory, "out of memory"};
  } catch (const std::system_error& error) {
    return {ErrorCode::io, error.what()};
  } catch (const std::exception& error) {
    return {ErrorCode::internal, error.what()};
  }
}

}  // namespace tensord
