#pragma once

#include <sys/types.h>

#include <tuple>

#include "store/gpu/uploader.h"
#include "store/os/ledger.h"

namespace tensord {

/// A GPU that the cache may keep segments on. It has a ledger of its own, which counts the GPU's
/// memory as the process's ledger counts the machine's. Thread-safe.
class GpuMemory {
 public:
  /// Throws unless its memory can be shared. `budget` is as in Ledger::set_budget.
  GpuMemory(const Gpu& gpu, std::optional<std::uint64_t> budget);

  const Gpu& gpu() const { return gpu_; }
  Ledger& ledger() { return ledger_; }

  /// Makes the context and the pinned buffers, unless they are there. The two below need that.
  void start();
  Uploader& uploader() { return *uploader_; }
  std::uint64_t granularity() const { return granularity_; }

 private:
  const Gpu& gpu_;
  Ledger ledger_;
  std::mutex mutex_;
  std::uint64_t granularity_ = 0;
  std::optional<Uploader> uploader_;
};

/// Where a segment lies: in main memory, or on a GPU.
struct Home {
  GpuMemory* gpu = nullptr;
  /// Nothing can seal a GPU's memory, so whoever has its descriptor could write to it. Only one
  /// user's workers get it.
  uid_t user = 0;

  /// Every result starts at a multiple of this.
  std::uint64_t alignment() const { return gpu != nullptr ? kGpuAlignment : kTensorAlignment; }

  bool operator<(const Home& other) const {
    return std::tie(gpu, user) < std::tie(other.gpu, other.user);
  }
};

}  // namespace tensord
