#pragma once

#include <list>
#include <mutex>

#include "store/base/bytes.h"
#include "store/gpu/gpu.h"
#include "store/os/mapping.h"

namespace tensord {

/// Copies to a GPU through a ring of pinned buffers. Threads fill some while the GPU empties the
/// rest. A copy is known to have arrived only after Gpu::synchronise(). Thread-safe.
class Uploader {
 public:
  /// A huge page, and a block that straddles into it.
  static constexpr std::uint64_t kBufferBytes = kHugePage + 4096;

  /// With a ring for that many threads. It grows if more are filling at once, as when one is stuck.
  Uploader(const Gpu& gpu, std::size_t threads);

  /// Has `fill` write up to kBufferBytes, and starts to copy them to `to`.
  void upload(std::byte* to, std::uint64_t bytes, const std::function<void(std::byte*)>& fill);

  /// Of any size.
  void upload(std::byte* to, Bytes bytes);

 private:
  struct Buffer {
    std::shared_ptr<void> memory;
    /// It has only the copy from this buffer.
    std::shared_ptr<cuda::OpaqueStream> stream;
  };

  Buffer make_buffer() const;

  const Gpu& gpu_;
  std::mutex mutex_;
  /// Those that no thread is filling, from the one whose copy began first.
  std::list<Buffer> ring_;
};

}  // namespace tensord
