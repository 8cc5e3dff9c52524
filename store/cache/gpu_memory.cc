#include "store/cache/gpu_memory.h"

#include <algorithm>

#include "store/gpu/gpu_mapping.h"

namespace tensord {

GpuMemory::GpuMemory(const Gpu& gpu, std::optional<std::uint64_t> budget)
    : gpu_(gpu), ledger_([&gpu] { return gpu.memory(); }) {
  if (!gpu.can_share()) {
    throw GpuError(ErrorCode::unsupported,
                   gpu.uuid() + " cannot share its memory between processes");
  }
  ledger_.set_budget(budget);
}

void GpuMemory::start() {
  // So many threads fill buffers faster than a bus empties them.
  constexpr std::size_t kMostThreads = 16;
  const std::lock_guard lock(mutex_);
  if (uploader_) return;
  granularity_ = tensord::granularity(gpu_);
  uploader_.emplace(gpu_, std::min<std::size_t>(usable_cores(), kMostThreads));
}

}  // namespace tensord
