// A stand-in for NVIDIA's libcuda.so.1, for machines with no GPU. It shows whether tensord keeps
// the rules of cuda.h, and nothing about a real GPU's behaviour or speed.
//
// $STAND_IN_GPUS lists the devices as "NAME:MEBIBYTES,...". Processes that use one name share that
// device. Its memory is memfds, at addresses that the host cannot follow. A copy happens only when
// someone waits for it. A call that breaks a rule fails or, where cuda.h leaves the outcome
// undefined, aborts.
#pragma once

#include "store/gpu/driver.h"

namespace tensord::cuda {

#pragma GCC visibility push(default)
extern "C" {

#define TENSORD_DECLARE(name, ...) Result name(__VA_ARGS__);
TENSORD_CUDA_CALLS(TENSORD_DECLARE)
#undef TENSORD_DECLARE

/// Where the host can see those bytes, with the access that a kernel would have. Null if a kernel
/// could not even read them.
std::byte* stand_in_view(Address address, std::size_t size);
}
#pragma GCC visibility pop

}  // namespace tensord::cuda
