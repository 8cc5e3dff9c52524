#pragma once

#include <optional>

#include "store/gpu/gpu.h"
#include "store/os/fd.h"

namespace tensord {

/// What the size of a GPU's shared memory must be a multiple of.
std::uint64_t granularity(const Gpu& gpu);

/// Memory of a GPU that can be shared by descriptor, mapped whole. The memory lasts as long as any
/// process has a mapping or a descriptor of it.
class GpuMapping {
 public:
  /// New memory, for writing. Its contents are unspecified.
  GpuMapping(const Gpu& gpu, std::uint64_t size);
  /// What another process has shared, read-only. It does not keep `memory` open.
  GpuMapping(const Gpu& gpu, std::uint64_t size, const Fd& memory);
  GpuMapping(const GpuMapping&) = delete;
  GpuMapping& operator=(const GpuMapping&) = delete;
  /// Waits for the GPU, which may still be using it.
  ~GpuMapping();

  /// Only the GPU can follow it.
  std::byte* data() const { return reinterpret_cast<std::byte*>(address_); }
  std::uint64_t size() const { return size_; }

  Fd share() const;

 private:
  struct Unmapped {};

  /// The others delegate to it, so that the destructor undoes what they had done if they throw.
  GpuMapping(Unmapped /*tag*/, const Gpu& gpu, std::uint64_t size) : gpu_(gpu), size_(size) {}

  void map(const Gpu::Scope& scope, cuda::Handle handle, int access);

  const Gpu& gpu_;
  const std::uint64_t size_;
  std::optional<cuda::Handle> handle_;
  cuda::Address address_ = 0;
  bool is_mapped_ = false;
};

}  // namespace tensord
