// The stand-in itself. The other tests show something only if it refuses what CUDA would.
#include <cstring>

#include "store/gpu/gpu_mapping.h"
#include "store/gpu/uploader.h"
#include "tests/gpu/devices.h"
#include "tests/support/expect.h"

namespace tensord::cuda {

TEST_CASE("the stand-in wants a context, whole granules and whole mappings") {
  const Gpu& gpu = Gpu::at(0);
  const Properties properties{kPinned, kByDescriptor, gpu.location()};
  Handle handle = 0;
  CHECK(cuMemCreate(&handle, 4 << 20, &properties, 0) != kSuccess);
  const Gpu::Scope scope(gpu);
  CHECK(cuMemCreate(&handle, 3 << 20, &properties, 0) != kSuccess);
  CHECK(cuMemCreate(&handle, 512 << 20, &properties, 0) == kOutOfMemory);
  REQUIRE(cuMemCreate(&handle, 4 << 20, &properties, 0) == kSuccess);
  Address address = 0;
  REQUIRE(cuMemAddressReserve(&address, 4 << 20, 0, 0, 0) == kSuccess);
  CHECK(cuMemMap(address, 2 << 20, 0, handle, 0) != kSuccess);
  REQUIRE(cuMemMap(address, 4 << 20, 0, handle, 0) == kSuccess);
  CHECK(stand_in_view(address, 1) == nullptr);
  CHECK(cuMemUnmap(address, 2 << 20) != kSuccess);
  CHECK(cuMemAddressFree(address, 4 << 20) != kSuccess);
  CHECK(cuMemRelease(handle) == kSuccess);
  CHECK(cuMemUnmap(address, 4 << 20) == kSuccess);
  CHECK(cuMemAddressFree(address, 4 << 20) == kSuccess);
}

TEST_CASE("the stand-in copies only when it is waited for, and frees with the last reference") {
  const Gpu& gpu = Gpu::at(0);
  const Gpu::Scope scope(gpu);
  const std::uint64_t before = gpu.memory().available;
  std::optional<GpuMapping> mapping(std::in_place, gpu, 2 << 20);
  Uploader uploader(gpu, 1);
  uploader.upload(mapping->data(), 1, [](std::byte* out) { *out = std::byte{7}; });
  CHECK(*stand_in_view(address_of(mapping->data()), 1) == std::byte{0});
  gpu.synchronise();
  CHECK(*stand_in_view(address_of(mapping->data()), 1) == std::byte{7});
  Fd shared = mapping->share();
  mapping.reset();
  CHECK(gpu.memory().available == before - (2 << 20));
  mapping.emplace(gpu, 2 << 20, shared);
  shared = {};
  CHECK(*stand_in_view(address_of(mapping->data()), 1) == std::byte{7});
  mapping.reset();
  CHECK(gpu.memory().available == before);
}

}  // namespace tensord::cuda
