#pragma once

#include <vector>

#include "store/gpu/gpu.h"
#include "tensord/options.h"
#include "tensord/tensor.h"

namespace tensord {

/// Null for main memory. Throws if `device` names no GPU that this process can use.
const Gpu* gpu_of(const Device& device);

/// Private copies on `gpu` of tensors that are all there already, or all in main memory.
std::vector<Tensor> copy_to(const Gpu& gpu, const std::vector<Tensor>& tensors);

}  // namespace tensord
