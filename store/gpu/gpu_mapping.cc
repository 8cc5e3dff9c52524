#include "store/gpu/gpu_mapping.h"

#include <fcntl.h>

namespace tensord {
namespace {

using cuda::check;

cuda::Properties shareable_on(const Gpu& gpu) {
  return {cuda::kPinned, cuda::kByDescriptor, gpu.location()};
}

}  // namespace

std::uint64_t granularity(const Gpu& gpu) {
  const cuda::Properties properties = shareable_on(gpu);
  std::size_t bytes = 0;
  check(Gpu::Scope(gpu)->cuMemGetAllocationGranularity(&bytes, &properties,
                                                       cuda::kMinimumGranularity),
        "cannot examine a GPU");
  return bytes;
}

GpuMapping::GpuMapping(const Gpu& gpu, std::uint64_t size) : GpuMapping(Unmapped(), gpu, size) {
  const Gpu::Scope scope(gpu);
  const cuda::Properties properties = shareable_on(gpu);
  cuda::Handle handle = 0;
  check(scope->cuMemCreate(&handle, size, &properties, 0), "cannot allocate on the GPU");
  map(scope, handle, cuda::kReadWrite);
}

GpuMapping::GpuMapping(const Gpu& gpu, std::uint64_t size, const Fd& memory)
    : GpuMapping(Unmapped(), gpu, size) {
  const Gpu::Scope scope(gpu);
  cuda::Handle handle = 0;
  // This call takes the descriptor's number in place of a pointer.
  void* const number = reinterpret_cast<void*>(static_cast<std::intptr_t>(memory.get()));
  check(scope->cuMemImportFromShareableHandle(&handle, number, cuda::kByDescriptor),
        "cannot import the daemon's GPU memory");
  map(scope, handle, cuda::kRead);
}

void GpuMapping::map(const Gpu::Scope& scope, cuda::Handle handle, int access) {
  handle_ = handle;
  check(scope->cuMemAddressReserve(&address_, size_, 0, 0, 0),
        "cannot reserve addresses on the GPU");
  check(scope->cuMemMap(address_, size_, 0, handle, 0), "cannot map GPU memory");
  is_mapped_ = true;
  const cuda::Access allowed{gpu_.location(), access};
  check(scope->cuMemSetAccess(address_, size_, &allowed, 1), "cannot open GPU memory");
}

GpuMapping::~GpuMapping() {
  if (!handle_) return;
  gpu_.clean_up([&](const Gpu::Scope& scope) {
    if (is_mapped_) scope->cuMemUnmap(address_, size_);
    if (address_ != 0) scope->cuMemAddressFree(address_, size_);
    scope->cuMemRelease(*handle_);
  });
}

Fd GpuMapping::share() const {
  int descriptor = -1;
  check(
      Gpu::Scope(gpu_)->cuMemExportToShareableHandle(&descriptor, *handle_, cuda::kByDescriptor, 0),
      "cannot share GPU memory");
  fcntl(descriptor, F_SETFD, FD_CLOEXEC);
  return Fd(descriptor);
}

}  // namespace tensord
