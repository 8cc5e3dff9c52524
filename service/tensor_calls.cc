// The calls that deliver tensors.
#include <algorithm>

#include "service/calls.h"
#include "store/base/digest.h"
#include "store/base/fail.h"
#include "store/base/text.h"
#include "store/cache/share.h"
#include "store/os/frame.h"

namespace tensord {
namespace {

/// Few enough headers that a reply stays small, and the caller reads one while the next is made.
constexpr std::size_t kHeaderBytes = 64 << 10;

template <typename Make>
auto planned(const Opened& opened, const Make& make) {
  try {
    return make(opened.snapshot->index());
  } catch (const Error& error) {
    fail(error.code(), "{}: {}", printable(opened.name), error.what());
  }
}

std::vector<Plan> plans_of(const Opened& opened, const v1::FetchRequest& request) {
  return planned(opened, [&](const Index& index) {
    if (request.has_filter()) return make_plans(index, read(request.filter()));
    std::vector<Plan> plans;
    plans.reserve(request.items_size());
    for (const auto& item : request.items()) plans.push_back(make_plan(index, read(item)));
    return plans;
  });
}

/// The caller's word on how it will go on, where that fits what it asks for.
Use use_of(v1::FetchRequest::Use said, const std::vector<Plan>& plans) {
  if (said == v1::FetchRequest::BATCH || plans.size() != 1) return Use::batch;
  return said == v1::FetchRequest::RUN && !plans[0].cut ? Use::run : Use::lookup;
}

/// Gathers the headers of a Fetch, with the descriptors that they refer to, into replies.
class Headers {
 public:
  Headers(Call& call, const Snapshot& snapshot) : call_(call) {
    message_.set_version(snapshot.version());
    message_.set_daemon(call.service.id());
  }

  v1::FetchReply::Header& add(const Plan& plan) {
    if (bytes_ >= kHeaderBytes || descriptors_.size() == kMaxDescriptors) send({}, false);
    auto& header = *message_.add_tensors();
    header.set_name(plan.entry->name);
    header.mutable_dtype()->assign(to_string(plan.dtype));
    header.mutable_shape()->Add(plan.shape().begin(), plan.shape().end());
    bytes_ += plan.entry->name.size() + 8 * (plan.shape().size() + 2);
    return header;
  }

  void add_skipped(const Index& index, const Filter& filter) {
    for (const SkippedEntry& entry : index.contents().skipped) {
      if (!passes(filter, entry.name)) continue;
      if (bytes_ >= kHeaderBytes) send({}, false);
      bytes_ += write(entry, *message_.add_skipped()) + 8;
    }
  }

  void add_placed(const Plan& plan, const Place& found) {
    auto& header = add(plan);
    const Segment* segment = found.placement.segment.get();
    if (segment == nullptr && found.file == nullptr) return;
    const std::uint64_t id = segment != nullptr ? segment->id() : found.file->id();
    int place = message_.segments_size() - 1;
    while (place >= 0 && message_.segments(place).id() != id) --place;
    if (place < 0) {
      place = message_.segments_size();
      auto& added = *message_.add_segments();
      added.set_id(id);
      added.set_size(segment != nullptr ? segment->size() : found.file->bytes().size());
      descriptors_.push_back(segment != nullptr ? lend(segment->file(), call_.caller.id)
                                                : found.file->descriptor().reopen());
    }
    header.set_segment(place);
    header.set_offset(found.placement.offset);
  }

  /// Sends the headers gathered so far, with `data`.
  void send(OwnedBytes data, bool is_last) {
    call_.exchange.send(
        {message_.SerializeAsString(), std::move(data), std::exchange(descriptors_, {}), is_last});
    message_.clear_tensors();
    message_.clear_segments();
    message_.clear_skipped();
    bytes_ = 0;
  }

 private:
  Call& call_;
  v1::FetchReply message_;
  std::vector<Fd> descriptors_;
  std::size_t bytes_ = 0;
};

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
         quote(item.name()), item.count(), item.first(), part.count);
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
                 const v1::FetchRequest& request, Headers& headers) {
  std::vector<Plan> sent = plans;
  std::vector<Part> parts = parts_to_send(sent, request);
  for (std::size_t i = 0; i < plans.size(); ++i) {
    auto& header = headers.add(plans[i]);
    if (sent[i].dtype != plans[i].dtype) {
      header.mutable_sent_dtype()->assign(to_string(sent[i].dtype));
    }
  }
  send_parts(call, opened, std::move(parts), use_of(request.use(), plans),
             [&](OwnedBytes buffer, bool is_last) { headers.send(std::move(buffer), is_last); });
}

}  // namespace

void get(Call& call, const v1::GetRequest& request) {
  const Opened opened = call.open(request);
  const std::vector plans{
      planned(opened, [&](const Index& index) { return make_plan(index, read(request)); })};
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
  std::vector<Plan> plans = plans_of(opened, request);
  Headers headers(call, *opened.snapshot);
  if (request.has_filter()) headers.add_skipped(opened.snapshot->index(), read(request.filter()));
  if (request.stream() || !call.caller.shares_memory) {
    return fetch_bytes(call, opened, plans, request, headers);
  }
  std::vector<Place> places =
      share(opened.snapshot, call.cache(), plans, use_of(request.use(), plans), {call.poll});
  for (std::size_t i = 0; i < plans.size(); ++i) {
    headers.add_placed(plans[i], places[i]);
    call.served += plans[i].bytes();
  }
  headers.send({}, true);
}

void digest(Call& call, const v1::DigestRequest& request) {
  const Opened opened = call.open(request.fetch());
  std::vector<Plan> plans = plans_of(opened, request.fetch());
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

void warm(Call& call, const v1::FetchRequest& request) {
  using namespace std::chrono_literals;
  const Opened opened = call.open(request);
  v1::Progress progress;
  progress.set_version(opened.snapshot->version());
  auto reported = std::chrono::steady_clock::now();
  const auto report = [&](std::uint64_t done, std::uint64_t total) {
    if (std::chrono::steady_clock::now() - reported < 100ms) return;
    reported = std::chrono::steady_clock::now();
    progress.set_done(done);
    progress.set_total(total);
    call.exchange.send({progress.SerializeAsString()});
  };
  progress.set_total(
      warm(opened.snapshot, call.cache(), plans_of(opened, request), {call.poll, report}));
  progress.set_done(progress.total());
  call.finish(progress);
}

}  // namespace tensord
