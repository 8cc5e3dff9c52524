// The methods of Checkpoint that deliver tensors, or have the daemon build them.
#include "client/checkpoint_state.h"
#include "client/collector.h"
#include "client/gpu_copy.h"
#include "store/base/fail.h"
#include "store/base/text.h"

namespace tensord {
namespace {

/// Makes a Fetch call, and returns the entries that its filter matched but that cannot be served.
std::vector<Skipped> call_fetch(
    Checkpoint::State& state, const v1::FetchRequest& request, const CallOptions& call,
    const std::function<void(const v1::FetchReply&, const Payload&)>& take,
    const Link::Restart& restart) {
  std::vector<Skipped> skipped;
  std::uint64_t daemon = 0;
  state.link->call_with_payload<v1::FetchReply>(
      Method::fetch, request, call,
      [&](const auto& reply, const Payload& payload) {
        daemon = reply.daemon();
        for (const auto& entry : reply.skipped()) skipped.push_back({entry.name(), entry.reason()});
        take(reply, payload);
      },
      [&] {
        skipped.clear();
        restart();
      });
  if (request.version() == state.opened.version()) state.hold->renew_if_lost(daemon, call);
  return skipped;
}

void report(const Checkpoint::State& state, const std::vector<Skipped>& skipped,
            const SkippedCallback& callback) {
  if (skipped.empty()) return;
  if (callback) return callback(skipped);
  fmt::print(stderr, "tensord: {}\n", describe_skipped(state.opened.checkpoint(), skipped));
}

/// From the daemon's memory on `gpu` or, if that is null, from its main memory or as bytes.
std::vector<Tensor> collect(Checkpoint::State& state, v1::FetchRequest& request,
                            const BatchOptions& options, bool read_only, const Gpu* gpu) {
  request.set_narrow(true);
  request.set_takes_bytes(true);
  request.set_gpu(gpu != nullptr ? gpu->uuid() : "");
  const bool is_alone = request.items_size() == 1;
  Collector collector(*state.link, {read_only, is_alone}, gpu);
  const std::vector<Skipped> skipped =
      call_fetch(state, request, options.call, std::bind_front(&Collector::take, &collector),
                 [&] { collector.restart(); });
  std::vector<Tensor> tensors = collector.finish();
  if (!request.has_filter() && std::ssize(tensors) != request.items_size()) {
    fail(ErrorCode::internal, "the daemon sent {} tensors of {}", tensors.size(),
         request.items_size());
  }
  report(state, skipped, options.on_skipped);
  return tensors;
}

std::vector<Tensor> fetch(Checkpoint::State& state, v1::FetchRequest& request,
                          const BatchOptions& options) {
  const Device& device = options.device;
  const Gpu* const gpu = gpu_of(device);
  if (gpu == nullptr) return collect(state, request, options, options.read_only, nullptr);

  std::optional<std::vector<Tensor>> shared;
  std::string reason = "the daemon was not started with --gpu, or is not on this host";
  try {
    request.set_only_if_there(!options.read_only || device.only_if_there);
    if (state.opened.has_gpus()) shared = collect(state, request, options, /*read_only=*/true, gpu);
  } catch (const GpuError& error) {
    reason = error.what();
  }
  if (shared) return options.read_only ? std::move(*shared) : copy_to(*gpu, *shared);
  if (options.read_only && device.on_private) device.on_private(reason);
  return copy_to(*gpu, collect(state, request, options, /*read_only=*/true, nullptr));
}

Tensor fetch_one(Checkpoint::State& state, const Request& wanted, const GetOptions& options) {
  auto request = about<v1::FetchRequest>(state.opened);
  if (!options.version.empty()) request.set_version(checked_text(options.version));
  write(wanted, *request.add_items());
  const bool is_whole = wanted.slice.empty() && !wanted.shard && !wanted.derived;
  request.set_use(is_whole ? v1::FetchRequest::RUN : v1::FetchRequest::LOOKUP);
  return std::move(fetch(state, request, {options.read_only, options.call, {}, options.device})[0]);
}

v1::FetchRequest filtered(const Checkpoint::State& state, const Filter& filter) {
  auto request = about<v1::FetchRequest>(state.opened);
  write(filter, *request.mutable_filter());
  return request;
}

}  // namespace

std::string describe_skipped(const std::string& checkpoint, const std::vector<Skipped>& skipped) {
  constexpr std::size_t kShown = 8;
  std::string text = printable(checkpoint) + ": left out what cannot be served:";
  for (std::size_t i = 0; i < std::min(skipped.size(), kShown); ++i) {
    text += fmt::format("{} {} ({})", i == 0 ? "" : ",", quote(skipped[i].name),
                        printable(skipped[i].reason));
  }
  if (skipped.size() > kShown) text += fmt::format(", and {} more", skipped.size() - kShown);
  return text;
}

Tensor Checkpoint::get(const std::string& name, const GetOptions& options) const {
  return fetch_one(*state_, {name, options.dtype, options.slice, options.shard, {}, options.scaled},
                   options);
}

Tensor Checkpoint::get(const Derived& derived, const GetOptions& options) const {
  return fetch_one(
      *state_, {"", options.dtype, options.slice, options.shard, derived, options.scaled}, options);
}

std::vector<Tensor> Checkpoint::get_many(std::span<const Request> requests,
                                         const BatchOptions& options) const {
  auto request = about<v1::FetchRequest>(state_->opened);
  for (const Request& wanted : requests) write(wanted, *request.add_items());
  return fetch(*state_, request, options);
}

std::vector<Tensor> Checkpoint::load(const Filter& filter, const BatchOptions& options) const {
  auto request = filtered(*state_, filter);
  return fetch(*state_, request, options);
}

void Checkpoint::stream(const Filter& filter, const StreamSink& sink,
                        const CallOptions& call) const {
  auto request = filtered(*state_, filter);
  request.set_stream(true);
  std::vector<TensorInfo> tensors;
  std::optional<std::vector<TensorInfo>> announced;
  const auto start = [&] {
    if (!announced) sink.start(announced.emplace(tensors));
  };
  Receiver receiver;
  // A version has the same bytes at any daemon, so after a restart those that the sink has are
  // skipped.
  std::uint64_t delivered = 0;
  std::uint64_t received = 0;
  const auto deliver = [&](std::size_t number, Bytes bytes) {
    const std::uint64_t known = std::min<std::uint64_t>(delivered - received, bytes.size());
    delivered = std::max(delivered, received += bytes.size());
    if (known == bytes.size()) return;
    start();
    sink.data(number, bytes.subspan(known));
  };
  const auto restart = [&] {
    receiver = {};
    received = 0;
    tensors.clear();
  };
  const std::vector<Skipped> skipped = call_fetch(
      *state_, request, call,
      [&](const auto& reply, const Payload& payload) {
        for (const auto& header : reply.tensors()) {
          const std::size_t number = tensors.size();
          receiver.expect(tensors.emplace_back(describe(header)).bytes(), 1,
                          std::bind_front(deliver, number));
        }
        for (const Bytes bytes : payload.data) receiver.feed(bytes);
      },
      restart);
  receiver.finish();
  start();
  report(*state_, skipped, sink.on_skipped);
}

std::uint64_t Checkpoint::warm(const Filter& filter, const ProgressCallback& progress,
                               const CallOptions& call) const {
  std::uint64_t total = 0;
  state_->link->call<v1::Progress>(
      Method::warm, filtered(*state_, filter), call,
      [&](const v1::Progress& reply) {
        total = reply.total();
        if (progress) progress(reply.done(), total);
      },
      [] {});
  return total;
}

}  // namespace tensord
