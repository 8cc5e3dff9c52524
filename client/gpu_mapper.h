#pragma once

#include <mutex>

#include "client/mapper.h"
#include "store/gpu/gpu.h"

namespace tensord {

/// Maps the daemon's segments on GPUs into this process, each once and read-only. Thread-safe.
class GpuMapper {
 public:
  /// `segment.file` has the hold, and `memory` the tensors.
  std::shared_ptr<std::byte> map(const Gpu& gpu, const Mapper::Segment& segment, const Fd& memory,
                                 std::uint64_t offset, std::uint64_t size);

 private:
  struct View;

  std::mutex mutex_;
  WeakMap<std::map<std::uint64_t, std::weak_ptr<View>>> views_;  ///< By the segment's id.
};

}  // namespace tensord
