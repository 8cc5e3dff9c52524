#include "tensord/dlpack.h"

#include <dlpack/dlpack.h>

#include "store/base/fail.h"
#include "store/base/text.h"

namespace tensord {

// The numbers are those of DLPack 1.1, which older headers lack.
std::optional<std::uint8_t> dlpack_code(DType dtype) {
  switch (dtype) {
    case DType::boolean: return 6;
    case DType::f8_e4m3: return 10;
    case DType::f8_e4m3fnuz: return 11;
    case DType::f8_e5m2: return 12;
    case DType::f8_e5m2fnuz: return 13;
    case DType::f8_e8m0: return 14;
    case DType::bf16: return kDLBfloat;
    case DType::f16:
    case DType::f32:
    case DType::f64: return kDLFloat;
    case DType::bc32: return std::nullopt;
    default: break;
  }
  const DTypeInfo& type = info(dtype);
  if (type.kind == DTypeKind::integer) return type.name.starts_with('u') ? kDLUInt : kDLInt;
  if (type.kind == DTypeKind::complex) return kDLComplex;
  return std::nullopt;
}

DLManagedTensor* to_dlpack(Tensor tensor) {
  const std::optional<std::uint8_t> code = dlpack_code(tensor.dtype());
  if (!code) {
    fail(ErrorCode::unsupported,
         "{} is {}, which DLPack cannot describe. Ask for f32, f16 or bf16.", quote(tensor.name()),
         to_string(tensor.dtype()));
  }
  struct Export {
    Tensor tensor;
    DLManagedTensor managed{};
  };
  auto* owner = new Export{std::move(tensor)};
  const Shape& shape = owner->tensor.shape();
  DLTensor& view = owner->managed.dl_tensor;
  view.data = owner->tensor.data();
  const std::optional<int> gpu = owner->tensor.gpu();
  view.device = {gpu ? kDLCUDA : kDLCPU, gpu.value_or(0)};
  view.ndim = static_cast<int>(shape.size());
  view.shape = const_cast<std::int64_t*>(shape.data());
  view.dtype = {*code, static_cast<std::uint8_t>(8 * info(owner->tensor.dtype()).block_bytes), 1};
  owner->managed.manager_ctx = owner;
  owner->managed.deleter = [](DLManagedTensor* self) {
    delete static_cast<Export*>(self->manager_ctx);
  };
  return &owner->managed;
}

}  // namespace tensord
