#include "store/gpu/driver.h"

#include <dlfcn.h>
#include <unistd.h>

#include "store/base/fail.h"
#include "store/base/text.h"

namespace tensord::cuda {
namespace {

[[noreturn]] void refuse(std::string_view why) {
  throw GpuError(ErrorCode::unsupported, fmt::format("no GPU can be used: {}", why));
}

std::string describe(const Driver& calls, Result result) {
  const char* text = nullptr;
  calls.cuGetErrorString(result, &text);
  return fmt::format("{} (CUDA error {})", text != nullptr ? text : "unknown", result);
}

Driver load() {
  void* const library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) refuse("NVIDIA's driver is not installed: " + printable(dlerror()));
  const auto find = [&]<typename Call>(Call& call, const char* name) {
    call = reinterpret_cast<Call>(dlsym(library, name));
    if (call == nullptr) refuse(fmt::format("NVIDIA's driver is too old to have {}", name));
  };
  Driver calls{};
#define TENSORD_FIND(name, ...) find(calls.name, #name);
  TENSORD_CUDA_CALLS(TENSORD_FIND)
#undef TENSORD_FIND
  if (const Result result = calls.cuInit(0); result != kSuccess) refuse(describe(calls, result));
  return calls;
}

}  // namespace

const Driver& driver() {
  static const std::pair<Driver, pid_t> loaded{load(), getpid()};
  if (loaded.second != getpid()) {
    refuse(
        "this process was forked from one that had used CUDA. Fork first, or spawn the workers.");
  }
  return loaded.first;
}

void check(Result result, std::string_view what) {
  if (result == kSuccess) return;
  throw GpuError(result == kOutOfMemory ? ErrorCode::out_of_memory : ErrorCode::io,
                 fmt::format("{}: {}", what, describe(driver(), result)));
}

}  // namespace tensord::cuda
