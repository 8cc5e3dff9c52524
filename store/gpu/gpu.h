#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <memory>

#include "store/gpu/driver.h"
#include "store/os/machine.h"

namespace tensord {

/// As cudaMalloc gives. Libraries choose their kernels by alignment, and so could round otherwise.
inline constexpr std::uint64_t kGpuAlignment = 256;

/// One of the GPUs that this process can see. It lasts as long as the process. Thread-safe.
class Gpu {
 public:
  /// Makes the GPU's primary context, which PyTorch uses too, current on this thread.
  class Scope {
   public:
    explicit Scope(const Gpu& gpu);
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

    const cuda::Driver* operator->() const { return &driver_; }

   private:
    const cuda::Driver& driver_;
  };

  /// In CUDA's order, which each process may have its own of. Both throw as cuda::driver() does.
  static const std::deque<Gpu>& all();
  static const Gpu& at(int number);

  explicit Gpu(int number);

  int number() const { return number_; }
  /// As nvidia-smi writes it. It is the same in every process.
  const std::string& uuid() const { return uuid_; }
  cuda::Location location() const { return {cuda::kOnDevice, device_}; }

  /// Whether its memory can be shared by descriptor.
  bool can_share() const;

  /// It makes no context, which would take memory. Without one, all counts as available.
  MemoryState memory() const;

  /// Waits for all the work that this process has given it.
  void synchronise() const;

  /// Runs `release` once that work is done. At exit or in a forked child it may not run at all.
  void clean_up(const std::function<void(const Scope&)>& release) const noexcept;

  /// Private memory, at an address that only the GPU can follow.
  std::shared_ptr<std::byte> allocate(std::uint64_t bytes) const;

 private:
  const int number_;
  int device_ = 0;
  std::string uuid_;
  mutable std::atomic<cuda::Context> context_ = nullptr;
};

inline cuda::Address address_of(const void* on_gpu) {
  return reinterpret_cast<cuda::Address>(on_gpu);
}

}  // namespace tensord
