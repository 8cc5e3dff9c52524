#pragma once

#include <nanobind/nanobind.h>

#include <chrono>
#include <functional>
#include <optional>

#include "tensord/options.h"

namespace tensord::python {

/// In seconds. None is no limit.
using Timeout = std::optional<double>;

/// Throws unless `seconds` is a number from 0 up. Infinity becomes some decades.
std::chrono::nanoseconds to_duration(double seconds);

/// One call into the client. The GIL is released for as long as this exists, and Ctrl-C ends the
/// call with whatever Python's signal handler raises.
class Call {
 public:
  explicit Call(Timeout timeout);
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;
  ~Call() { retake_gil(); }

  const CallOptions& options() const { return options_; }

  /// Runs `action` with the GIL held. Only the calling thread may use it.
  void with_gil(const std::function<void()>& action);

 private:
  void retake_gil();

  CallOptions options_;
  PyThreadState* thread_;
};

/// Returns action(options), run as a Call.
template <typename Action>
decltype(auto) call(Timeout timeout, const Action& action) {
  const Call released(timeout);
  return action(released.options());
}

/// Makes every C++ exception that leaves this module a tensord.Error.
void translate_errors();

}  // namespace tensord::python
