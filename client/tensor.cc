#include "tensord/tensor.h"

#include <cstdlib>

#include "store/base/fail.h"
#include "store/base/text.h"
#include "store/os/mapping.h"

namespace tensord {

Tensor::Tensor(std::string name, DType dtype, Shape shape, std::shared_ptr<std::byte> data,
               bool read_only, std::optional<int> gpu)
    : name_(std::move(name)),
      shape_(std::move(shape)),
      data_(std::move(data)),
      size_(element_count(shape_)),
      dtype_(dtype),
      read_only_(read_only),
      gpu_(gpu) {}

Tensor Tensor::zeros(std::string name, DType dtype, Shape shape) {
  const std::uint64_t bytes = byte_size(dtype, shape);
  const std::shared_ptr<void> block(std::calloc(bytes + kTensorAlignment, 1), std::free);
  if (!block) fail(ErrorCode::out_of_memory, "cannot allocate {}", human_bytes(bytes));
  const auto start = round_up(reinterpret_cast<std::uintptr_t>(block.get()), kTensorAlignment);
  return {std::move(name), dtype, std::move(shape), {block, reinterpret_cast<std::byte*>(start)}};
}

std::span<std::byte> Tensor::mutable_bytes() {
  if (read_only_) fail(ErrorCode::invalid_argument, "{} was asked for read-only", quote(name_));
  return {data_.get(), bytes().size()};
}

void Tensor::refuse_gpu() const {
  fail(ErrorCode::invalid_argument, "{} is on a GPU. Use data() or to_dlpack().", quote(name_));
}

void Tensor::require(DType dtype) const {
  if (dtype == dtype_) return;
  fail(ErrorCode::invalid_argument, "{} is {}, not {}", quote(name_), to_string(dtype_),
       to_string(dtype));
}

}  // namespace tensord
