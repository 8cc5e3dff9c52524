#include "client/python/native/framework.h"

#include <dlpack/dlpack.h>

#include "store/base/fail.h"
#include "store/base/text.h"
#include "tensord/dlpack.h"

namespace tensord::python {

namespace nb = nanobind;

namespace {

/// Disables Python's garbage collector, which would otherwise scan every object again and again
/// while a large batch is made. For 100,000 PyTorch tensors that takes three times as long as
/// making them.
class GcPause {
 public:
  GcPause() = default;
  GcPause(const GcPause&) = delete;
  GcPause& operator=(const GcPause&) = delete;
  ~GcPause() {
    if (was_enabled_) PyGC_Enable();
  }

 private:
  const bool was_enabled_ = PyGC_Disable() != 0;
};

/// The same memory as integers: of an element's size, or bytes if the dtype is packed. If rows are
/// not whole blocks, it has one dimension.
Tensor as_integers(Tensor tensor, DType dtype = DType::u8) {
  const auto owner = std::make_shared<const Tensor>(std::move(tensor));
  Shape shape = owner->shape();
  if (info(owner->dtype()).block_length > 1) {
    if (shape.empty() || shape.back() % info(owner->dtype()).block_length != 0) {
      shape = {owner->size()};
    }
    shape.back() = static_cast<std::int64_t>(byte_size(owner->dtype(), shape.back()));
  }
  return {
      owner->name(),      dtype,
      std::move(shape),   std::shared_ptr<std::byte>(owner, static_cast<std::byte*>(owner->data())),
      owner->read_only(), owner->gpu()};
}

int get_buffer(PyObject* self, Py_buffer* view, int flags) {
  const Tensor& tensor = *nb::inst_ptr<Tensor>(self);
  return PyBuffer_FillInfo(view, self, const_cast<std::byte*>(tensor.bytes().data()),
                           std::ssize(tensor.bytes()), tensor.read_only() ? 1 : 0, flags);
}

constexpr const char* kCapsuleName = "dltensor";

/// A consumer takes over a capsule's tensor by renaming the capsule.
void free_unless_taken(PyObject* capsule) {
  if (PyCapsule_IsValid(capsule, kCapsuleName) == 0) return;
  auto* managed = static_cast<DLManagedTensor*>(PyCapsule_GetPointer(capsule, kCapsuleName));
  managed->deleter(managed);
}

}  // namespace

nb::tuple to_tuple(const Shape& shape) {
  auto tuple = nb::steal<nb::tuple>(PyTuple_New(std::ssize(shape)));
  if (!tuple.is_valid()) throw nb::python_error();
  for (std::size_t i = 0; i < shape.size(); ++i) {
    PyTuple_SetItem(tuple.ptr(), static_cast<Py_ssize_t>(i), nb::int_(shape[i]).release().ptr());
  }
  return tuple;
}

Framework::Framework(Protocol protocol, nb::callable make, const nb::dict& dtypes)
    : protocol_(protocol), make_(std::move(make)) {
  for (const auto [name, dtype] : dtypes) {
    dtypes_[parse_dtype(nb::str(name).c_str())] = nb::borrow(dtype);
  }
}

nb::object Framework::through_buffer(Tensor tensor, nb::handle dtype) const {
  const nb::tuple shape = to_tuple(tensor.shape());
  return make_(shape, dtype, nb::cast(std::move(tensor)));
}

nb::object Framework::through_dlpack(Tensor tensor) const {
  DLManagedTensor* managed = to_dlpack(std::move(tensor));
  const nb::object capsule = nb::steal(PyCapsule_New(managed, kCapsuleName, free_unless_taken));
  if (!capsule.is_valid()) {
    managed->deleter(managed);
    throw nb::python_error();
  }
  return make_(capsule);
}

nb::object Framework::array(Tensor tensor) const {
  const DTypeInfo& type = info(tensor.dtype());
  const auto own = dtypes_.find(tensor.dtype());
  if (own == dtypes_.end()) {
    if (type.block_length > 1) return array(as_integers(std::move(tensor)));
    fail(ErrorCode::unsupported,
         "{} is {}, which this framework cannot hold. Ask for it as f32, f16 or bf16.",
         quote(tensor.name()), type.name);
  }
  if (protocol_ == Protocol::buffer) return through_buffer(std::move(tensor), own->second);
  // PyTorch had its narrowest floats some releases before it took them through DLPack.
  if (type.block_bytes == 1 ? type.kind == DTypeKind::floating : !dlpack_code(own->first)) {
    const DType integers = type.block_bytes == 1 ? DType::u8 : DType::i32;
    return through_dlpack(as_integers(std::move(tensor), integers)).attr("view")(own->second);
  }
  return through_dlpack(std::move(tensor));
}

nb::list Framework::list(std::vector<Tensor> tensors) const {
  const GcPause pause;
  nb::list arrays;
  for (Tensor& tensor : tensors) arrays.append(array(std::move(tensor)));
  return arrays;
}

nb::dict Framework::dict(std::vector<Tensor> tensors) const {
  const GcPause pause;
  nb::dict arrays;
  for (Tensor& tensor : tensors) {
    const nb::str name(tensor.name().data(), tensor.name().size());
    arrays[name] = array(std::move(tensor));
  }
  return arrays;
}

void Framework::bind(nb::module_& module) {
  static const PyType_Slot kSlots[] = {{Py_bf_getbuffer, reinterpret_cast<void*>(get_buffer)}, {}};
  const nb::class_<Tensor> memory(module, "Memory", nb::type_slots(kSlots));

  nb::class_<Framework>(module, "Framework")
      .def_static("through_buffer",
                  [](nb::callable make, const nb::dict& dtypes) {
                    return Framework(Protocol::buffer, std::move(make), dtypes);
                  })
      .def_static("through_dlpack", [](nb::callable make, const nb::dict& dtypes) {
        return Framework(Protocol::dlpack, std::move(make), dtypes);
      });
}

}  // namespace tensord::python
