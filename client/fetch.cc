// How a checkpoint's tensors get to the worker.
#include "client/checkpoint_state.h"
#include "client/receiver.h"
#include "store/os/mapping.h"
#include "store/tensor/fail.h"

namespace tensord {
namespace {

using Header = v1::FetchReply::Header;

TensorInfo describe(const Header& header) {
  return {
      header.name(), parse_dtype(header.dtype()), {header.shape().begin(), header.shape().end()}};
}

/// Private memory for each of `tensors`. Neighbours share an allocation, to fill huge pages.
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

/// Builds tensors from the replies to a Fetch.
class Collector {
 public:
  Collector(Link& link, bool read_only)
      : mapper_(link.shares_memory() ? &link.mapper() : nullptr), read_only_(read_only) {}

  void take(const v1::FetchReply& reply, const Payload& payload) {
    mapper_ != nullptr ? map(reply, payload) : receive(reply, payload);
  }

  /// The last that was mapped.
  const v1::FetchReply::Segment& segment() const { return segment_; }

  std::vector<Tensor> finish() {
    if (!receiver_.is_complete()) fail(ErrorCode::internal, "the daemon sent too few bytes");
    return std::move(tensors_);
  }

 private:
  void add(TensorInfo tensor, std::shared_ptr<std::byte> data) {
    tensors_.emplace_back(std::move(tensor.name), tensor.dtype, std::move(tensor.shape),
                          std::move(data), read_only_);
  }

  void map(const v1::FetchReply& reply, const Payload& payload) {
    const Mapper::Wish wish{read_only_, /*is_alone=*/reply.tensors_size() == 1};
    for (const Header& header : reply.tensors()) {
      TensorInfo tensor = describe(header);
      const std::uint64_t size = tensor.bytes();
      if (size == 0) {
        add(std::move(tensor), allocate_private(0));
        continue;
      }
      const std::uint32_t place = header.segment();
      if (place >= std::min<std::size_t>(reply.segments_size(), payload.descriptors.size())) {
        fail(ErrorCode::internal, "the daemon sent a tensor without its segment");
      }
      const auto& segment = reply.segments(static_cast<int>(place));
      add(std::move(tensor),
          mapper_->map({payload.descriptors[place], segment.id(), segment.size()}, header.offset(),
                       size, wish));
    }
    if (!reply.segments().empty()) segment_ = *reply.segments().rbegin();
  }

  void receive(const v1::FetchReply& reply, const Payload& payload) {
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

  Mapper* const mapper_;
  const bool read_only_;
  Receiver receiver_;
  v1::FetchReply::Segment segment_;
  std::vector<Tensor> tensors_;
};

std::vector<Tensor> fetch(Checkpoint::State& state, v1::FetchRequest& request, Collector& collector,
                          const CallOptions& call) {
  request.set_narrow(true);
  std::uint64_t daemon = 0;
  state.link->call_with_payload<v1::FetchReply>(Method::fetch, request, call,
                                                [&](const auto& reply, const Payload& payload) {
                                                  daemon = reply.daemon();
                                                  collector.take(reply, payload);
                                                });
  std::vector<Tensor> tensors = collector.finish();
  if (!request.has_filter() && std::ssize(tensors) != request.items_size()) {
    fail(ErrorCode::internal, "the daemon sent {} tensors of {}", tensors.size(),
         request.items_size());
  }
  if (request.version() == state.opened.version()) state.renew_hold(daemon, call);
  return tensors;
}

/// Learns what else lies in the segment of the one tensor that `request` asks for.
void list_neighbours(Checkpoint::State& state, v1::FetchRequest& request,
                     const Neighbours::Wish& wish, const CallOptions& call) {
  request.set_neighbours(true);
  state.link->call<v1::FetchReply>(Method::fetch, request, call, [&](const auto& reply) {
    if (reply.segments_size() != 1) return;
    for (const Header& header : reply.tensors()) {
      state.neighbours.add(describe(header), {reply.segments(0).id(), header.offset()}, wish);
    }
  });
}

v1::FetchRequest filtered(const Checkpoint::State& state, const Filter& filter) {
  auto request = state.request<v1::FetchRequest>();
  write(filter, *request.mutable_filter());
  return request;
}

}  // namespace

Tensor Checkpoint::get(const std::string& name, const GetOptions& options) const {
  Mapper& mapper = state_->link->mapper();
  const Neighbours::Wish wish{options.dtype, options.read_only};
  const bool is_plain = options.slice.empty() && !options.shard && options.version.empty();
  if (auto tensor = is_plain ? state_->neighbours.take(mapper, name, wish) : std::nullopt) {
    return std::move(*tensor);
  }
  auto request = state_->request<v1::FetchRequest>();
  if (!options.version.empty()) request.set_version(checked_text(options.version));
  write({name, options.dtype, options.slice, options.shard}, *request.add_items());
  Collector collector(*state_->link, options.read_only);
  Tensor tensor = std::move(fetch(*state_, request, collector, options.call)[0]);
  const auto& segment = collector.segment();
  if (is_plain && state_->neighbours.count_get(mapper, segment.id(), segment.results(), wish)) {
    list_neighbours(*state_, request, wish, options.call);
  }
  return tensor;
}

std::vector<Tensor> Checkpoint::get_many(std::span<const Request> requests,
                                         const BatchOptions& options) const {
  auto request = state_->request<v1::FetchRequest>();
  for (const Request& wanted : requests) write(wanted, *request.add_items());
  Collector collector(*state_->link, options.read_only);
  return fetch(*state_, request, collector, options.call);
}

std::vector<Tensor> Checkpoint::load(const Filter& filter, const BatchOptions& options) const {
  auto request = filtered(*state_, filter);
  Collector collector(*state_->link, options.read_only);
  return fetch(*state_, request, collector, options.call);
}

void Checkpoint::stream(const Filter& filter, const StreamSink& sink,
                        const CallOptions& call) const {
  auto request = filtered(*state_, filter);
  request.set_stream(true);
  std::vector<TensorInfo> tensors;
  bool has_started = false;
  const auto start = [&] {
    if (!std::exchange(has_started, true)) sink.start(tensors);
  };
  std::size_t next = 0;
  std::uint64_t left = 0;  // Of the tensor before `next`.
  const auto find_unfinished = [&] {
    while (left == 0 && next < tensors.size()) left = tensors[next++].bytes();
    return left > 0;
  };
  state_->link->call_with_payload<v1::FetchReply>(
      Method::fetch, request, call, [&](const auto& reply, const Payload& payload) {
        for (const Header& header : reply.tensors()) tensors.push_back(describe(header));
        for (Bytes bytes : payload.data) {
          while (!bytes.empty()) {
            start();
            if (!find_unfinished()) fail(ErrorCode::internal, "the daemon sent too many bytes");
            const Bytes piece = bytes.first(std::min<std::uint64_t>(left, bytes.size()));
            sink.data(next - 1, piece);
            left -= piece.size();
            bytes = bytes.subspan(piece.size());
          }
        }
      });
  if (find_unfinished()) fail(ErrorCode::internal, "the daemon sent too few bytes");
  start();
}

std::uint64_t Checkpoint::warm(const Filter& filter, const ProgressCallback& progress,
                               const CallOptions& call) const {
  std::uint64_t total = 0;
  state_->link->call<v1::Progress>(Method::warm, filtered(*state_, filter), call,
                                   [&](const v1::Progress& reply) {
                                     total = reply.total();
                                     if (progress) progress(reply.done(), total);
                                   });
  return total;
}

}  // namespace tensord
