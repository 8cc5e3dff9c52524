// The calls that deliver tensors.
#include <algorithm>
#include <future>

#include "service/headers.h"
#include "store/base/digest.h"
#include "store/base/fail.h"
#include "store/base/text.h"
#include "store/cache/share.h"

namespace tensord {
namespace {

template <typename Make>
auto planned(Call& call, const Opened& opened, const Make& make) {
  try {
    return call.memory.run([&] { return make(opened.snapshot->index()); });
  } catch (const Error& error) {
    fail(error.code(), "{}: {}", printable(opened.name), error.what());
  }
}

std::vector<Plan> plans_of(Call& call, const Opened& opened, const v1::FetchRequest& request) {
  std::vector<Plan> all = planned(call, opened, [&](const Index& index) {
    if (request.has_filter()) return make_plans(index, read(request.filter()));
    std::vector<Plan> plans;
    plans.reserve(request.items_size());
    std::size_t inputs = 0;
    for (const auto& item : request.items()) {
      const Formula* formula = plans.emplace_back(make_plan(index, read(item))).formula();
      if (formula != nullptr && (inputs += formula->input_count) > kMaxTensors) {
        fail(ErrorCode::limit,
             "a batch's derived tensors can be made of {} stored ones, or sections of them",
             with_commas(kMaxTensors));
      }
    }
    return plans;
  });
  call.memory.add(all.size() * kBytesPerResult);
  return all;
}

/// Whether the results are a few rows, say, which would cost a segment more than they cost to send.
/// Shards are not: they are weights, which other workers want too.
bool are_small_slices(const std::vector<Plan>& plans) {
  constexpr std::uint64_t kMostBytes = 256 << 10;
  std::uint64_t bytes = 0;
  return !plans.empty() && std::ranges::all_of(plans, [&](const Plan& plan) {
    return plan.is_slice() && (bytes += plan.bytes()) <= kMostBytes;
  });
}

/// The caller's word on how it will go on, where that fits what it asks for.
Use use_of(v1::FetchRequest::Use said, const std::vector<Plan>& plans) {
  if (said == v1::FetchRequest::BATCH || plans.size() != 1) return Use::batch;
  return said == v1::FetchRequest::RUN && plans[0].is_whole() ? Use::run : Use::lookup;
}

/// Streams `parts` to `send`, which is called at least once.
void send_parts(Call& call, const Opened& opened, std::vector<Part> parts, Use use,
                const std::function<void(OwnedBytes, bool is_last)>& send) {
  std::uint64_t left = 0;
  for (const Part& part : parts) left += byte_size(part.plan->dtype, part.count);
  if (left == 0) return send({}, true);
  stream(*opened.snapshot, call.cache(), std::move(parts), use, call.poll, [&](OwnedBytes buffer) {
    const std::size_t size = buffer.bytes.size();
    left -= size;
    send(std::move(buffer), left == 0);
    call.served += size;
  });
}

void restrict_to_range(Part& part, const v1::FetchRequest::Item& item) {
  const std::int64_t block = info(part.plan->dtype).block_length;
  if (item.first() < 0 || item.count() < 0 || item.first() > part.count ||
      item.count() > part.count - item.first() || item.first() % block != 0 ||
      item.count() % block != 0) {
    fail(ErrorCode::out_of_range, "{}: {} elements from {} are not whole blocks within its {}",
         quote(part.plan->name()), item.count(), item.first(), part.count);
  }
  part.first = item.first();
  part.count = item.count();
}

/// What a Fetch sends as bytes. It narrows `plans`, at which the parts point.
std::vector<Part> parts_to_send(std::vector<Plan>& plans, const v1::FetchRequest& request) {
  std::vector<Part> parts = whole_parts(plans);
  for (std::size_t i = 0; i < plans.size(); ++i) {
    Part& part = parts[i];
    if (const int at = static_cast<int>(i);
        !request.has_filter() && request.items(at).count() != 0) {
      restrict_to_range(part, request.items(at));
    }
    if (!request.narrow()) continue;
    Plan narrow = narrowed(plans[i]);
    const std::int64_t block = info(narrow.dtype).block_length;
    if (part.first % block == 0 && part.count % block == 0) plans[i] = std::move(narrow);
  }
  return parts;
}

void fetch_bytes(Call& call, const Opened& opened, const std::vector<Plan>& plans,
                 const v1::FetchRequest& request, Use use, Headers& headers) {
  std::vector<Plan> sent = plans;
  std::vector<Part> parts = parts_to_send(sent, request);
  for (std::size_t i = 0; i < plans.size(); ++i) {
    auto& header = headers.add(plans[i].name(), plans[i].dtype, plans[i].shape());
    if (sent[i].dtype != plans[i].dtype) {
      header.mutable_sent_dtype()->assign(to_string(sent[i].dtype));
    }
  }
  send_parts(call, opened, std::move(parts), use,
             [&](OwnedBytes buffer, bool is_last) { headers.send(std::move(buffer), is_last); });
}

void add_skipped(const Opened& opened, const v1::FetchRequest& request, Headers& headers) {
  if (request.has_filter()) headers.add_skipped(opened.snapshot->index(), read(request.filter()));
}

void send_places(Call& call, const std::vector<Plan>& plans, const std::vector<Place>& places,
                 Headers& headers) {
  for (std::size_t i = 0; i < plans.size(); ++i) {
    headers.add(plans[i].name(), plans[i].dtype, plans[i].shape(), places[i]);
    call.served += plans[i].bytes();
  }
  headers.send({}, true);
}

void fetch_to_gpu(Call& call, const Opened& opened, const std::vector<Plan>& plans,
                  const v1::FetchRequest& request, Use use, Headers& headers) {
  std::vector<Place> places;
  try {
    const Home home{&call.cache().gpu(request.gpu()), call.caller.user};
    places = share_on_gpu(opened.snapshot, call.cache(), plans, use, call.monitor(), home,
                          !request.only_if_there());
  } catch (const GpuError& error) {
    if (!request.only_if_there()) call.service.count_gpu_refusal();
    headers.decline(as_utf8(error.what()));
    return headers.send({}, true);
  }
  headers.mark_as_on_gpu();
  add_skipped(opened, request, headers);
  send_places(call, plans, places, headers);
}

}  // namespace

void get(Call& call, const v1::GetRequest& request) {
  const Opened opened = call.open(request);
  const std::vector plans{
      planned(call, opened, [&](const Index& index) { return make_plan(index, read(request)); })};
  v1::GetReply reply;
  reply.set_version(opened.snapshot->version());
  reply.mutable_dtype()->assign(to_string(plans[0].dtype));
  reply.mutable_shape()->Add(plans[0].shape().begin(), plans[0].shape().end());
  reply.set_size(plans[0].bytes());
  send_parts(call, opened, whole_parts(plans), use_of(v1::FetchRequest::RUN, plans),
             [&](OwnedBytes buffer, bool is_last) {
               call.exchange.send({reply.SerializeAsString(), std::move(buffer), {}, is_last});
               reply.Clear();
               reply.set_version(opened.snapshot->version());
             });
}

void fetch(Call& call, const v1::FetchRequest& request) {
  const Opened opened = call.open(request);
  std::vector<Plan> plans = plans_of(call, opened, request);
  Headers headers(call, opened.snapshot->version());
  const Use use = use_of(request.use(), plans);
  const bool is_mapped = call.caller.shares_memory && !request.stream();
  if (is_mapped && !request.gpu().empty())
    return fetch_to_gpu(call, opened, plans, request, use, headers);
  add_skipped(opened, request, headers);
  if (!is_mapped) return fetch_bytes(call, opened, plans, request, use, headers);
  if (request.takes_bytes() && are_small_slices(plans)) {
    headers.mark_as_bytes();
    return fetch_bytes(call, opened, plans, request, Use::lookup, headers);
  }
  send_places(call, plans, share(opened.snapshot, call.cache(), plans, use, call.monitor()),
              headers);
}

void digest(Call& call, const v1::DigestRequest& request) {
  const Opened opened = call.open(request.fetch());
  std::vector<Plan> plans = plans_of(call, opened, request.fetch());
  std::uint64_t left = request.bytes() == 0 ? UINT64_MAX : request.bytes();
  Digest sum;
  stream(*opened.snapshot, call.cache(), parts_to_send(plans, request.fetch()), Use::batch,
         call.poll, [&](const OwnedBytes& buffer) {
           const Bytes taken =
               buffer.bytes.first(std::min<std::uint64_t>(left, buffer.bytes.size()));
           sum.add(taken);
           left -= taken.size();
         });
  v1::DigestReply reply;
  reply.set_digest(sum.text());
  call.finish(reply);
}

// Other workers may be waiting for this build. So it has a thread of its own, and goes on when the
// caller does not read its progress.
void warm(Call& call, const v1::FetchRequest& request) {
  using namespace std::chrono_literals;
  const Opened opened = call.open(request);
  const std::vector<Plan> plans = plans_of(call, opened, request);
  std::atomic<std::uint64_t> done = 0;
  std::atomic<std::uint64_t> total = 0;
  std::atomic<bool> has_left = false;
  const Monitor monitor{[&] {
                          if (has_left) fail(ErrorCode::cancelled, "the caller has gone");
                        },
                        [&](std::uint64_t now_done, std::uint64_t now_total) {
                          done = now_done;
                          total = now_total;
                        },
                        [&] { return has_left.load(); }};
  auto built = std::async(std::launch::async,
                          [&] { return warm(opened.snapshot, call.cache(), plans, monitor); });
  const AtExit leave([&] { has_left = true; });

  v1::Progress progress;
  progress.set_version(opened.snapshot->version());
  for (auto waited = 0ms; built.wait_for(kPollInterval) == std::future_status::timeout;) {
    call.poll();
    if ((waited += kPollInterval) % 100ms != 0ms || total == 0) continue;
    progress.set_total(total);
    progress.set_done(std::min<std::uint64_t>(done, progress.total()));
    call.exchange.send({progress.SerializeAsString()});
  }
  progress.set_total(built.get());
  progress.set_done(progress.total());
  call.finish(progress);
}

}  // namespace tensord
