#include "store/gpu/gpu.h"

#include <fmt/format.h>

#include <span>

namespace tensord {

using cuda::check;
using cuda::driver;

Gpu::Scope::Scope(const Gpu& gpu) : driver_(driver()) {
  cuda::Context context = gpu.context_;
  if (context == nullptr) {
    // It is never released, so threads that race here do no harm.
    check(driver_.cuDevicePrimaryCtxRetain(&context, gpu.device_), "cannot start " + gpu.uuid_);
    gpu.context_ = context;
  }
  check(driver_.cuCtxPushCurrent_v2(context), "cannot use the GPU");
}

Gpu::Scope::~Scope() {
  cuda::Context popped = nullptr;
  driver_.cuCtxPopCurrent_v2(&popped);
}

const std::deque<Gpu>& Gpu::all() {
  const cuda::Driver& calls = driver();
  // Never destroyed, because tensors may be freed after main() has returned.
  static const std::deque<Gpu>* const gpus = [&] {
    int count = 0;
    check(calls.cuDeviceGetCount(&count), "cannot count the GPUs");
    auto found = std::make_unique<std::deque<Gpu>>();
    for (int number = 0; number < count; ++number) found->emplace_back(number);
    return found.release();
  }();
  return *gpus;
}

const Gpu& Gpu::at(int number) {
  if (number < 0 || number >= std::ssize(all())) {
    throw GpuError(ErrorCode::invalid_argument,
                   fmt::format("there is no GPU {}: this process sees {}, numbered from 0", number,
                               all().size()));
  }
  return all()[number];
}

Gpu::Gpu(int number) : number_(number) {
  cuda::Uuid bytes{};
  check(driver().cuDeviceGet(&device_, number), "cannot find a GPU");
  check(driver().cuDeviceGetUuid_v2(&bytes, device_), "cannot identify a GPU");
  uuid_ = "GPU";
  std::span<const std::uint8_t> rest = bytes;
  for (const std::size_t length : {4, 2, 2, 2, 6}) {
    uuid_ += fmt::format("-{:02x}", fmt::join(rest.first(length), ""));
    rest = rest.subspan(length);
  }
}

bool Gpu::can_share() const {
  int can = 0;
  check(driver().cuDeviceGetAttribute(&can, cuda::kHasDescriptors, device_),
        "cannot examine a GPU");
  return can != 0;
}

MemoryState Gpu::memory() const {
  std::size_t total = 0;
  check(driver().cuDeviceTotalMem_v2(&total, device_), "cannot examine a GPU");
  std::size_t available = total;
  if (context_ != nullptr)
    check(Scope(*this)->cuMemGetInfo_v2(&available, &total), "cannot examine a GPU");
  return {total, available};
}

void Gpu::synchronise() const { check(Scope(*this)->cuCtxSynchronize(), "the GPU has failed"); }

void Gpu::clean_up(const std::function<void(const Scope&)>& release) const noexcept try {
  const Scope scope(*this);
  scope->cuCtxSynchronize();
  release(scope);
} catch (const std::exception&) {
  // The driver has shut down, or belongs to the parent. The process's end frees the memory.
}

std::shared_ptr<std::byte> Gpu::allocate(std::uint64_t bytes) const {
  cuda::Address address = 0;
  if (bytes == 0) return nullptr;
  check(Scope(*this)->cuMemAlloc_v2(&address, bytes), "cannot allocate a private copy on the GPU");
  return {reinterpret_cast<std::byte*>(address), [this](std::byte* start) {
            clean_up([&](const Scope& scope) { scope->cuMemFree_v2(address_of(start)); });
          }};
}

}  // namespace tensord
