#pragma once

#include "store/cache/segment_writer.h"
#include "store/gpu/gpu_mapping.h"

namespace tensord {

/// Writes a GPU's memory. Pieces are decoded straight into the pinned buffers that they leave from.
class GpuWriter final : public SegmentWriter {
 public:
  GpuWriter(GpuMemory& memory, std::uint64_t size)
      : memory_(memory), mapping_(memory.gpu(), size) {}

  void write(Parts piece, const Target::Fill& fill) override;
  bool needs_buffer(std::uint64_t bytes) const override { return bytes > Uploader::kBufferBytes; }
  Backing finish(Depot* depot, Description description) override;

 private:
  GpuMemory& memory_;
  const GpuMapping mapping_;
};

}  // namespace tensord
