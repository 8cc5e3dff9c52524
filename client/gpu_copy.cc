#include "client/gpu_copy.h"

#include <algorithm>
#include <charconv>

#include "store/base/fail.h"
#include "store/base/parallel.h"
#include "store/base/text.h"
#include "store/gpu/uploader.h"

namespace tensord {
namespace {

void upload(const Gpu& gpu, const std::vector<Tensor>& tensors, const std::vector<Tensor>& copies) {
  // Pinning a buffer takes as long as several copies from it, so each thread must have enough to
  // do.
  constexpr std::uint64_t kBytesPerThread = 64 << 20;
  constexpr std::uint64_t kMostThreads = 8;
  std::vector<std::pair<std::byte*, Bytes>> pieces;
  std::uint64_t total = 0;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const Bytes bytes = tensors[i].bytes();
    for (std::uint64_t at = 0; at < bytes.size(); at += kHugePage) {
      pieces.emplace_back(static_cast<std::byte*>(copies[i].data()) + at,
                          bytes.subspan(at, std::min(kHugePage, bytes.size() - at)));
    }
    total += bytes.size();
  }
  const auto threads =
      std::min<std::uint64_t>({1 + total / kBytesPerThread, usable_cores(), kMostThreads});
  Uploader uploader(gpu, pieces.size() > 1 ? threads : 0);
  for_each_in_parallel(
      pieces.size(), threads, [] {},
      [&](std::size_t i) { uploader.upload(pieces[i].first, pieces[i].second); });
}

}  // namespace

const Gpu* gpu_of(const Device& device) {
  if (device.name.empty() || device.name == "cpu") return nullptr;
  constexpr std::string_view kStart = "cuda:";
  const std::string_view digits =
      std::string_view(device.name)
          .substr(device.name.starts_with(kStart) ? kStart.size() : device.name.size());
  int number = 0;
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), number);
  if (error != std::errc() || end != digits.data() + digits.size()) {
    fail(ErrorCode::invalid_argument, R"({} is no device. Use "cpu", or "cuda:0" and so on.)",
         quote(device.name));
  }
  return &Gpu::at(number);
}

std::vector<Tensor> copy_to(const Gpu& gpu, const std::vector<Tensor>& tensors) {
  std::vector<Tensor> copies;
  copies.reserve(tensors.size());
  const Gpu::Scope scope(gpu);
  for (const Tensor& tensor : tensors) {
    const std::uint64_t bytes = byte_size(tensor.dtype(), tensor.size());
    const Tensor& copy =
        copies.emplace_back(tensor.name(), tensor.dtype(), tensor.shape(), gpu.allocate(bytes),
                            /*read_only=*/false, gpu.number());
    if (!tensor.gpu() || bytes == 0) continue;
    cuda::check(scope->cuMemcpyDtoDAsync_v2(address_of(copy.data()), address_of(tensor.data()),
                                            bytes, nullptr),
                "cannot copy on the GPU");
  }
  if (!tensors.empty() && !tensors[0].gpu()) upload(gpu, tensors, copies);
  gpu.synchronise();
  return copies;
}

}  // namespace tensord
