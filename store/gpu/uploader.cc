#include "store/gpu/uploader.h"

#include <algorithm>

#include "store/base/wait.h"

namespace tensord {

using cuda::check;

Uploader::Uploader(const Gpu& gpu, std::size_t threads) : gpu_(gpu) {
  while (ring_.size() < 2 * threads) ring_.push_back(make_buffer());
}

Uploader::Buffer Uploader::make_buffer() const {
  const Gpu::Scope scope(gpu_);
  Buffer buffer;
  void* memory = nullptr;
  check(scope->cuMemHostAlloc(&memory, kBufferBytes, 0), "cannot pin a buffer for the GPU");
  buffer.memory.reset(memory, [this](void* own) {
    gpu_.clean_up([&](const Gpu::Scope& in) { in->cuMemFreeHost(own); });
  });
  cuda::Stream stream = nullptr;
  check(scope->cuStreamCreate(&stream, cuda::kNonBlocking), "cannot create a stream on the GPU");
  buffer.stream.reset(stream, [this](cuda::Stream own) {
    gpu_.clean_up([&](const Gpu::Scope& in) { in->cuStreamDestroy_v2(own); });
  });
  return buffer;
}

void Uploader::upload(std::byte* to, std::uint64_t bytes,
                      const std::function<void(std::byte*)>& fill) {
  std::list<Buffer> taken;
  std::unique_lock lock(mutex_);
  if (!ring_.empty()) taken.splice(taken.end(), ring_, ring_.begin());
  lock.unlock();
  if (taken.empty()) taken.push_back(make_buffer());
  const AtExit give_back([&] {
    lock.lock();
    ring_.splice(ring_.end(), taken);
    lock.unlock();
  });
  const auto& [memory, stream] = taken.front();
  const Gpu::Scope scope(gpu_);
  check(scope->cuStreamSynchronize(stream.get()), "cannot copy to the GPU");
  fill(static_cast<std::byte*>(memory.get()));
  check(scope->cuMemcpyHtoDAsync_v2(address_of(to), memory.get(), bytes, stream.get()),
        "cannot copy to the GPU");
}

void Uploader::upload(std::byte* to, Bytes bytes) {
  for (std::uint64_t done = 0; done < bytes.size(); done += kBufferBytes) {
    const Bytes next = bytes.subspan(done, std::min(kBufferBytes, bytes.size() - done));
    upload(to + done, next.size(), [&](std::byte* buffer) { std::ranges::copy(next, buffer); });
  }
}

}  // namespace tensord
