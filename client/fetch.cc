// How a checkpoint's tensors get to the worker.
#include "client/checkpoint_state.h"
#include "client/collector.h"
#include "store/tensor/fail.h"

namespace tensord {
namespace {

struct Fetched {
  std::vector<Tensor> tensors;
  /// The last that was mapped.
  v1::FetchReply::Segment segment;
};

Fetched fetch(Checkpoint::State& state, v1::FetchRequest& request, bool read_only,
              const CallOptions& call) {
  request.set_narrow(true);
  Collector collector(*state.link, read_only);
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
  return {std::move(tensors), collector.segment()};
}

/// Learns what else lies in the segment of the one tensor that `request` asks for.
void list_neighbours(Checkpoint::State& state, v1::FetchRequest& request,
                     const Neighbours::Wish& wish, const CallOptions& call) {
  request.set_neighbours(true);
  state.link->call<v1::FetchReply>(Method::fetch, request, call, [&](const auto& reply) {
    if (reply.segments_size() != 1) return;
    for (const auto& header : reply.tensors()) {
      state.neighbours.add(describe(header), {reply.segments(0).id(), header.offset()}, wish);
    }
  });
}

v1::FetchRequest filtered(const Checkpoint::State& state, const Filter& filter) {
  auto request = about<v1::FetchRequest>(state.opened);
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
  auto request = about<v1::FetchRequest>(state_->opened);
  if (!options.version.empty()) request.set_version(checked_text(options.version));
  write({name, options.dtype, options.slice, options.shard}, *request.add_items());
  auto [tensors, segment] = fetch(*state_, request, options.read_only, options.call);
  if (is_plain && state_->neighbours.count_get(mapper, segment.id(), segment.results(), wish)) {
    list_neighbours(*state_, request, wish, options.call);
  }
  return std::move(tensors[0]);
}

std::vector<Tensor> Checkpoint::get_many(std::span<const Request> requests,
                                         const BatchOptions& options) const {
  auto request = about<v1::FetchRequest>(state_->opened);
  for (const Request& wanted : requests) write(wanted, *request.add_items());
  return fetch(*state_, request, options.read_only, options.call).tensors;
}

std::vector<Tensor> Checkpoint::load(const Filter& filter, const BatchOptions& options) const {
  auto request = filtered(*state_, filter);
  return fetch(*state_, request, options.read_only, options.call).tensors;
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
        for (const auto& header : reply.tensors()) tensors.push_back(describe(header));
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
