#include "server/upstream/content.h"

#include <random>

#include "client/receiver.h"
#include "server/upstream/packed_parts.h"
#include "server/upstream/remote_index.h"
#include "store/base/digest.h"
#include "store/base/fail.h"
#include "store/base/text.h"
#include "store/base/unique_id.h"
#include "store/os/heap_meter.h"

namespace tensord {
namespace {

/// Takes the first `count` elements off `parts`.
void drop_elements(std::vector<Part>& parts, std::int64_t count) {
  for (Part& part : parts) {
    const std::int64_t taken = std::min(count, part.count);
    part = {part.plan, part.first + taken, part.count - taken,
            part.offset + byte_size(part.plan->dtype, taken)};
    count -= taken;
  }
  std::erase_if(parts, [](const Part& part) { return part.count == 0; });
}

/// `parts`, with offsets from the first one's. The origin can send quantised elements as stored
/// only in whole blocks, so a ragged end becomes a part of its own.
std::vector<Part> split_at_blocks(Parts parts) {
  std::vector<Part> split;
  for (const Part& part : parts) {
    const std::int64_t block = info(part.plan->entry->dtype).block_length;
    const std::int64_t head = std::min((block - part.first % block) % block, part.count);
    const std::int64_t tail = (part.count - head) % block;
    std::int64_t done = 0;
    for (const std::int64_t count : {head, part.count - head - tail, tail}) {
      if (count == 0) continue;
      split.push_back({part.plan, part.first + done, count,
                       part.offset - parts[0].offset + byte_size(part.plan->dtype, done)});
      done += count;
    }
  }
  return split;
}

/// A request for `parts` as a stream, which names no checkpoint yet.
v1::FetchRequest request_for(Parts parts) {
  v1::FetchRequest request;
  request.set_narrow(true);
  request.set_stream(true);
  for (const Part& part : parts) {
    auto& item = *request.add_items();
    write(request_for(*part.plan), item);
    item.set_first(part.first);
    item.set_count(part.count);
  }
  return request;
}

/// Whether an error is the origin's answer, and not a failure to get one.
bool is_answer(const Error& error) {
  return error.code() != ErrorCode::unavailable && error.code() != ErrorCode::cancelled &&
         error.code() != ErrorCode::deadline_exceeded;
}

}  // namespace

UpstreamContent::UpstreamContent(std::shared_ptr<Origin> origin, std::string name,
                                 std::shared_ptr<Hold> hold, bool inherits, const Poll& poll)
    : origin_(std::move(origin)),
      name_(std::move(name)),
      // Results can outlast this object in the cache. A later one has no receipts for them.
      key_(inherits ? key_of_copy(hold->opened().version())
                    : fmt::format("upstream {:x}", unique_id())),
      hold_(std::move(hold)),
      may_move_(!inherits),
      index_(fetch_index(poll)) {
  take_sample(poll);
}

Index UpstreamContent::fetch_index(const Poll& poll) {
  // What gRPC allocates cannot be metered, so the listing is estimated.
  constexpr std::uint64_t kBytesPerTensor = 320;
  const v1::OpenReply& opened = hold_->opened();
  const Reservation for_listing(
      Expense::requests,
      bytes_amount(std::min<std::uint64_t>(opened.tensors(), kMaxTensors) * kBytesPerTensor));
  const Listing listing = origin_->link().list_tensors(opened, {.on_wait = poll});
  const auto metadata = origin_->link().metadata(opened, {.on_wait = poll});
  HeapMeter meter;
  Index index = meter.run([&] { return index_of(opened.format(), listing, metadata); });
  index_memory_ = meter.keep();
  return index;
}

// Without a sample, a node that has fetched little would take any model of the same shapes for its
// own.
void UpstreamContent::take_sample(const Poll& poll) {
  constexpr std::size_t kTensors = 64;
  constexpr std::int64_t kElements = 256;  // Whole blocks of every dtype.
  std::vector<std::uint32_t> numbers;
  std::ranges::sample(index_.in_file_order(), std::back_inserter(numbers), kTensors,
                      std::mt19937());
  std::vector<Plan> plans;
  plans.reserve(numbers.size());
  for (const std::uint32_t number : numbers) plans.push_back(whole_plan(index_, number, {}));
  std::vector<Part> parts = whole_parts(plans);
  for (Part& part : parts) part.count = std::min(part.count, kElements);
  Receipt receipt{request_for(parts).SerializeAsString()};
  try {
    receipt.digest = receipt.digest_at(origin_->link(), hold_->opened(), poll);
    receipts_.add(std::move(receipt));
  } catch (const Error& error) {
    if (!is_answer(error)) throw;
    may_move_ = false;  // The origin is too old to give digests, or a tensor is damaged.
  }
}

std::shared_ptr<Hold> UpstreamContent::current() const {
  const std::lock_guard lock(mutex_);
  return hold_;
}

bool UpstreamContent::matches(const Receipt& receipt, const Hold& hold, const Poll& poll) const {
  try {
    return receipt.digest_at(origin_->link(), hold.opened(), poll) == receipt.digest;
  } catch (const Error& error) {
    if (!is_answer(error)) throw;
    return false;
  }
}

bool UpstreamContent::adopt(const std::shared_ptr<Hold>& hold, const Poll& poll) {
  const std::string& version = hold->opened().version();
  const auto turn = turns_.take(version, poll);
  std::shared_ptr<Hold> earlier;  // Its call is cancelled after the lock is released.
  std::unique_lock lock(mutex_);
  // Receipts can be added while the lock is released, and are then tested too.
  for (std::size_t tested = 0; version != hold_->opened().version(); ++tested) {
    // One daemon gives two versions only for two states of the files, however alike they look.
    if (!may_move_ || !receipts_.is_complete() || version == refused_ ||
        hold->daemon() == hold_->daemon() ||
        layout_part(version) != layout_part(hold_->opened().version())) {
      return false;
    }
    if (tested == receipts_.size()) break;
    const Receipt& receipt = receipts_[tested];
    lock.unlock();
    const bool is_same = matches(receipt, *hold, poll);
    lock.lock();
    if (!is_same) refused_ = version;
  }
  earlier = std::exchange(hold_, hold);
  return true;
}

void UpstreamContent::keep_to(const std::string& version) {
  const std::lock_guard lock(mutex_);
  if (hold_->opened().version() != version) {
    fail(ErrorCode::changed,
         "{} changed, reopen the checkpoint: version {} is gone. This node now reads the copy {}.",
         quote(name_), version, hold_->opened().version());
  }
  may_move_ = false;
}

void UpstreamContent::refresh() {
  const auto now = Origin::Clock::now();
  if (now - asked_.load() < origin_->timeout()) return;
  asked_ = now;
  v1::OpenRequest request;
  request.set_checkpoint(name_);
  try {
    origin_->try_once([] {},
                      [&](const Origin::Turn& turn) {
                        const auto hold =
                            origin_->link().hold(request, {.deadline = now + origin_->timeout()});
                        is_outdated_ = !adopt(hold, turn.poll);
                      });
  } catch (const Error& error) {
    if (is_gone(error)) is_outdated_ = true;
  }
}

/// Holds the copy again or, if the origin no longer has it, moves to the one that it has.
void UpstreamContent::find_copy(const Poll& poll) {
  auto same = about<v1::OpenRequest>(current()->opened());
  same.set_renewal(true);
  v1::OpenRequest other;
  other.set_checkpoint(name_);
  for (const auto& request : {same, other}) {
    try {
      if (adopt(origin_->link().hold(request, {.on_wait = poll}), poll)) return;
    } catch (const Error& error) {
      if (!is_gone(error)) throw;
    }
  }
  fail(ErrorCode::changed, "{} changed, reopen the checkpoint: version {} is gone", quote(name_),
       same.version());
}

/// Carries `attempt` over outages, and over to whichever copy is there after one.
void UpstreamContent::persist(const Poll& poll, const Origin::Attempt& attempt) {
  origin_->persist(poll, [&](const Origin::Turn& turn) {
    try {
      return attempt(turn);
    } catch (const Error& error) {
      if (!is_gone(error)) throw;
    }
    find_copy(turn.poll);
    attempt(turn);
  });
}

/// Leaves in `parts` what has not arrived, also when it throws.
void UpstreamContent::fetch(std::vector<Part>& parts, std::byte* base, const Origin::Turn& turn) {
  const std::shared_ptr<Hold> hold = current();
  v1::FetchRequest request = request_for(parts);
  Receipt receipt{request.SerializeAsString()};
  request.MergeFrom(about<v1::FetchRequest>(hold->opened()));
  Receiver receiver;
  Digest digest;
  std::size_t described = 0;
  std::uint64_t daemon = 0;
  const auto receive = [&](const v1::FetchReply& reply, const Payload& payload) {
    daemon = reply.daemon();
    for (const auto& header : reply.tensors()) {
      const Part& part = parts.at(described++);
      receiver.expect(header, part.plan->dtype, part.count, base + part.offset);
    }
    for (const Bytes bytes : payload.data) {
      digest.add(bytes);
      receipt.bytes += bytes.size();
      receiver.feed(bytes);
    }
    if (!payload.data.empty()) turn.progressed();
  };
  const auto keep_what_arrived = [&] {
    const std::lock_guard lock(mutex_);
    // If the content has moved meanwhile, the new copy was not tested for these bytes.
    if (receipt.bytes == 0 || hold_->opened().version() != request.version()) return;
    receipt.digest = digest.text();
    receipts_.add(std::move(receipt));
    drop_elements(parts, receiver.elements_written());
  };
  try {
    origin_->link().call_with_payload<v1::FetchReply>(
        Method::fetch, request, {.on_wait = turn.poll}, receive, /*restart=*/nullptr);
  } catch (const Error&) {
    keep_what_arrived();
    throw;
  }
  if (described != parts.size() || !receiver.is_complete()) {
    fail(ErrorCode::internal, "the origin sent too few bytes");
  }
  keep_what_arrived();
  hold->renew_if_lost(daemon, {.on_wait = turn.poll});
}

void UpstreamContent::read(Parts parts, std::byte* out, const Poll& poll) {
  const auto receive = [&](Parts wanted, std::byte* to) {
    std::vector<Part> rest = split_at_blocks(wanted);
    persist(poll, [&](const Origin::Turn& turn) {
      while (!rest.empty()) fetch(rest, to, turn);
    });
  };
  PackedParts packed(index_);
  std::vector<Part> others;
  for (const Part& part : parts) {
    if (!packed.add(part)) others.push_back(part);
  }
  if (!others.empty()) receive(others, out + (others[0].offset - parts[0].offset));
  packed.decode(receive, parts[0].offset, out);
}

void UpstreamContent::verify(const Poll& poll) {
  persist(poll, [&](const Origin::Turn& turn) {
    origin_->link().verify(current()->opened(), {.on_wait = turn.poll});
  });
}

}  // namespace tensord
