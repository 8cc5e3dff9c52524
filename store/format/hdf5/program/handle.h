// C++ wrappers for libhdf5: Handle closes an identifier, and checked() turns a failure into an
// exception.
#pragma once

#include <hdf5.h>

#include <utility>

namespace tensord::hdf5 {

/// Throws what the file driver met, or else the innermost cause on libhdf5's error stack.
[[noreturn]] void fail_library();

/// Passes on a result of libhdf5's, unless it is negative.
template <typename Result>
Result checked(Result result) {
  if (result < Result{}) fail_library();
  return result;
}

/// Owns an identifier of any kind.
class Handle {
 public:
  Handle() = default;
  /// Takes a call's result, and throws if the call failed.
  explicit Handle(hid_t id) : id_(checked(id)) {}
  Handle(Handle&& other) noexcept : id_(std::exchange(other.id_, H5I_INVALID_HID)) {}
  Handle& operator=(Handle other) noexcept {
    std::swap(id_, other.id_);
    return *this;
  }
  ~Handle() {
    if (id_ >= 0) H5Idec_ref(id_);
  }

  operator hid_t() const { return id_; }

 private:
  hid_t id_ = H5I_INVALID_HID;
};

}  // namespace tensord::hdf5
