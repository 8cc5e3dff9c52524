#include "client/python/native/call.h"

#include <unistd.h>

#include <algorithm>

#include "store/base/fail.h"
#include "store/base/text.h"

namespace tensord::python {

namespace nb = nanobind;

std::chrono::nanoseconds to_duration(double seconds) {
  if (!(seconds >= 0)) {
    fail(ErrorCode::invalid_argument, "a time is a number of seconds from 0 up, not {}", seconds);
  }
  return std::chrono::nanoseconds(static_cast<std::int64_t>(std::min(seconds, 1e9) * 1e9));
}

Call::Call(Timeout timeout) {
  if (timeout) options_.deadline = std::chrono::steady_clock::now() + to_duration(*timeout);
  options_.on_wait = [this] {
    if (gettid() != getpid()) return;  // Python handles signals on its main thread alone.
    with_gil([] {
      if (PyErr_CheckSignals() != 0) throw nb::python_error();
    });
  };
  thread_ = PyEval_SaveThread();
}

void Call::with_gil(const std::function<void()>& action) {
  struct Release {
    ~Release() { PyEval_SaveThread(); }
  };
  retake_gil();
  const Release afterwards;
  action();
}

void Call::retake_gil() {
  try {
    PyEval_RestoreThread(thread_);
  } catch (...) {
    // The interpreter is exiting, and has ended this daemon thread with pthread_exit. To unwind
    // further would abort the process, so the thread waits for the end, as it does in Python 3.14.
    for (;;) pause();
  }
}

void translate_errors() {
  nb::register_exception_translator([](const std::exception_ptr& thrown, void* /*payload*/) {
    try {
      std::rethrow_exception(thrown);
    } catch (...) {
      const Error error = current_error();
      const std::string code(to_string(error.code()));
      const nb::object type = nb::module_::import_("tensord._errors").attr("BY_CODE")[code.c_str()];
      PyErr_SetString(type.ptr(), as_utf8(error.what()).c_str());
    }
  });
}

}  // namespace tensord::python
