#pragma once

#include <stdexcept>
#include <string>
#include <string_view>

#include "tensord/export.h"

namespace tensord {

/// Why a call failed. docs/operations.md says what to do about each.
enum class ErrorCode {
  invalid_argument,
  out_of_range,  ///< A slice or a shard does not fit the tensor.
  checkpoint_not_found,
  tensor_not_found,
  bad_checkpoint,  ///< Damaged, incomplete, or no checkpoint at all.
  unsupported,
  changed,  ///< The version asked for is gone. Open the checkpoint again.
  io,
  permission_denied,
  unauthenticated,
  out_of_memory,
  limit,
  unavailable,
  deadline_exceeded,
  cancelled,
  internal,
};

/// The enumerator's own spelling, such as "tensor_not_found".
TENSORD_API std::string_view to_string(ErrorCode code);

/// The one exception type that tensord throws.
class TENSORD_API Error : public std::runtime_error {
 public:
  Error(ErrorCode code, const std::string& message) : std::runtime_error(message), code_(code) {}

  ErrorCode code() const noexcept { return code_; }

 private:
  ErrorCode code_;
};

}  // namespace tensord
