"""store/gpu/driver.h against NVIDIA's own cuda.h, which comes with PyTorch's packages."""

import subprocess
from pathlib import Path

import pytest
import torch

from support import REPOSITORY

CHECKS = """
#include <cuda.h>
#include <string_view>
#include <type_traits>
#include "store/gpu/driver.h"
using namespace tensord::cuda;

template <typename Ours, typename Theirs>
constexpr bool passes_alike() {
  if constexpr (std::is_pointer_v<Ours> != std::is_pointer_v<Theirs>) return false;
  else if constexpr (std::is_same_v<Ours, Context>) return std::is_same_v<Theirs, CUcontext>;
  else if constexpr (std::is_same_v<Ours, Stream>) return std::is_same_v<Theirs, CUstream>;
  else if constexpr (std::is_same_v<Ours, Theirs>) return true;
  else if constexpr (!std::is_pointer_v<Ours>) return sizeof(Ours) == sizeof(Theirs);
  else return passes_alike<std::remove_pointer_t<Ours>, std::remove_pointer_t<Theirs>>();
}
template <typename... Ours, typename... Theirs>
constexpr bool are_alike(Result (*)(Ours...), CUresult (*)(Theirs...)) {
  return (passes_alike<Ours, Theirs>() && ...);
}
#define SPELL(name) #name
// A name that cuda.h maps to a later one is out of date.
#define CHECK(name, ...) \\
  static_assert(are_alike(static_cast<Result (*)(__VA_ARGS__)>(nullptr), &::name)); \\
  static_assert(std::string_view(#name) == SPELL(name));
TENSORD_CUDA_CALLS(CHECK)

static_assert(offsetof(Location, device) == offsetof(CUmemLocation, id));
static_assert(offsetof(Access, flags) == offsetof(CUmemAccessDesc, flags));
static_assert(offsetof(Properties, handle_types) ==
              offsetof(CUmemAllocationProp, requestedHandleTypes));
static_assert(offsetof(Properties, location) == offsetof(CUmemAllocationProp, location));
static_assert(offsetof(Properties, flags) == offsetof(CUmemAllocationProp, allocFlags));
"""
CONSTANTS = {
    "kSuccess": "CUDA_SUCCESS",
    "kOutOfMemory": "CUDA_ERROR_OUT_OF_MEMORY",
    "kHasDescriptors": "CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED",
    "kByDescriptor": "CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR",
    "kMinimumGranularity": "CU_MEM_ALLOC_GRANULARITY_MINIMUM",
    "kNonBlocking": "CU_STREAM_NON_BLOCKING",
    "kPinned": "CU_MEM_ALLOCATION_TYPE_PINNED",
    "kOnDevice": "CU_MEM_LOCATION_TYPE_DEVICE",
    "kRead": "CU_MEM_ACCESS_FLAGS_PROT_READ",
    "kReadWrite": "CU_MEM_ACCESS_FLAGS_PROT_READWRITE",
}


def test_our_declarations_are_those_of_cuda_h():
    headers = sorted(Path(torch.__file__).parents[1].glob("nvidia/*/include/cuda.h"))
    if not headers:
        pytest.skip("this build of PyTorch has no CUDA")
    equal = "".join(f"static_assert({ours} == {theirs});\n" for ours, theirs in CONSTANTS.items())
    folders = [f"-I{each}" for each in (REPOSITORY, REPOSITORY / "include", headers[-1].parent)]
    command = ["c++", "-std=c++20", "-fsyntax-only", *folders, "-xc++", "-"]
    compiled = subprocess.run(command, input=CHECKS + equal, text=True, capture_output=True)
    assert compiled.returncode == 0, compiled.stderr
