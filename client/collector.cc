#include "client/collector.h"

#include "store/base/fail.h"
#include "store/os/mapping.h"

namespace tensord {
namespace {

using Header = v1::FetchReply::Header;

/// Private memory for each of `tensors`. Consecutive tensors share an allocation, so that small
/// ones get huge pages too.
std::vector<std::shared_ptr<std::byte>> allocate(const std::vector<TensorInfo>& tensors) {
  constexpr std::uint64_t kGroupBytes = 32 << 20;
  std::vector<std::shared_ptr<std::byte>> places;
  while (places.size() < tensors.size()) {
    std::vector<std::uint64_t> offsets;
    std::uint64_t used = 0;
    for (std::size_t i = places.size(); i < tensors.size(); ++i) {
      const std::uint64_t size = round_up(tensors[i].bytes(), kTensorAlignment);
      if (!offsets.empty() && used + size > kGroupBytes) break;
      offsets.push_back(std::exchange(used, used + size));
    }
    const std::shared_ptr<std::byte> group = allocate_private(used);
    for (const std::uint64_t offset : offsets) places.emplace_back(group, group.get() + offset);
  }
  return places;
}

}  // namespace

TensorInfo describe(const Header& header) {
  return {
      header.name(), parse_dtype(header.dtype()), {header.shape().begin(), header.shape().end()}};
}

std::vector<Tensor> Collector::finish() {
  if (!declined_.empty()) throw GpuError(ErrorCode::unsupported, declined_);
  receiver_.finish();
  return std::move(tensors_);
}

void Collector::add(TensorInfo tensor, std::shared_ptr<std::byte> data) {
  tensors_.emplace_back(std::move(tensor.name), tensor.dtype, std::move(tensor.shape),
                        std::move(data), options_.read_only,
                        gpu_ != nullptr ? std::optional(gpu_->number()) : std::nullopt);
}

void Collector::take(const v1::FetchReply& reply, const Payload& payload) {
  if (gpu_ != nullptr && !reply.is_on_gpu()) {
    declined_ = reply.declined().empty() ? "the daemon is too old to know GPUs" : reply.declined();
    return;
  }
  link_.shares_memory() && !reply.has_bytes() ? map(reply, payload) : receive(reply, payload);
}

void Collector::map(const v1::FetchReply& reply, const Payload& payload) {
  Mapper& mapper = link_.mapper();
  const std::size_t each = gpu_ != nullptr ? 2 : 1;
  for (const Header& header : reply.tensors()) {
    TensorInfo tensor = describe(header);
    const std::uint64_t size = tensor.bytes();
    if (size == 0) {
      add(std::move(tensor), gpu_ != nullptr ? nullptr : allocate_private(0));
      continue;
    }
    const std::uint32_t place = header.segment();
    if (place >= std::min<std::size_t>(reply.segments_size(), payload.descriptors.size() / each)) {
      fail(ErrorCode::internal, "the daemon sent a tensor without its segment");
    }
    const auto& sent = reply.segments(static_cast<int>(place));
    const Mapper::Segment segment{payload.descriptors[each * place], sent.id(), sent.size()};
    add(std::move(tensor),
        gpu_ == nullptr
            ? mapper.map(segment, header.offset(), size, options_)
            : link_.gpu_mapper().map(*gpu_, segment, payload.descriptors[each * place + 1],
                                     header.offset(), size));
  }
}

void Collector::receive(const v1::FetchReply& reply, const Payload& payload) {
  std::vector<TensorInfo> tensors;
  for (const Header& header : reply.tensors()) tensors.push_back(describe(header));
  std::vector<std::shared_ptr<std::byte>> places = allocate(tensors);
  for (int i = 0; i < reply.tensors_size(); ++i) {
    receiver_.expect(reply.tensors(i), tensors[i].dtype, element_count(tensors[i].shape),
                     places[i].get());
    add(std::move(tensors[i]), std::move(places[i]));
  }
  for (const Bytes bytes : payload.data) receiver_.feed(bytes);
}

}  // namespace tensord
