#pragma once

#include <nanobind/nanobind.h>

#include <map>
#include <vector>

#include "tensord/tensor.h"

namespace tensord::python {

/// Hands tensors to NumPy or to PyTorch without a copy. An array keeps its tensor's memory.
///
/// A packed dtype comes as its bytes, with the last dimension counted in bytes.
class Framework {
 public:
  enum class Protocol {
    buffer,  ///< make(shape, dtype, buffer)
    dlpack,  ///< make(capsule)
  };

  /// `dtypes` has the framework's own dtypes, by tensord's names for them.
  Framework(Protocol protocol, nanobind::callable make, const nanobind::dict& dtypes);

  nanobind::object array(Tensor tensor) const;
  nanobind::list list(std::vector<Tensor> tensors) const;
  nanobind::dict dict(std::vector<Tensor> tensors) const;

  /// Adds this class, and the type that owns a NumPy array's memory, to `module`.
  static void bind(nanobind::module_& module);

 private:
  nanobind::object through_buffer(Tensor tensor, nanobind::handle dtype) const;
  nanobind::object through_dlpack(Tensor tensor) const;

  Protocol protocol_;
  nanobind::callable make_;
  std::map<DType, nanobind::object> dtypes_;
};

nanobind::tuple to_tuple(const Shape& shape);

}  // namespace tensord::python
