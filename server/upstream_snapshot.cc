#include "server/upstream_snapshot.h"

#include <unordered_map>

#include "client/receiver.h"
#include "store/os/wait.h"
#include "store/tensor/fail.h"
#include "store/tensor/text.h"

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

/// Whether the origin answered that it does not have the version.
bool is_unknown(const Error& error) {
  return error.code() == ErrorCode::changed || is_absent(error);
}

}  // namespace

UpstreamSnapshot::UpstreamSnapshot(std::shared_ptr<Origin> origin, std::string name, Held held,
                                   const Poll& poll)
    : origin_(std::move(origin)),
      name_(std::move(name)),
      version_(held.reply.version()),
      held_(std::move(held)),
      index_(fetch_index(poll)) {}

Index UpstreamSnapshot::fetch_index(const Poll& poll) const {
  const Held held = current();
  const auto unit = std::make_shared<const Affine>();
  Contents contents;
  std::vector<std::uint32_t> originals;
  std::unordered_map<std::string_view, std::uint32_t> numbers;
  const Listing listing = origin_->link().list_tensors(held.reply, {.on_wait = poll});
  for (const TensorInfo& tensor : listing.tensors) {
    const std::uint32_t number = contents.entries.size();
    numbers.emplace(tensor.name, number);
    originals.push_back(tensor.alias_of.empty() ? number : numbers.at(tensor.alias_of));
    // The origin applies a PyTorch tensor's scales. Here it matters only that it has some.
    const DTypeInfo& type = info(tensor.dtype);
    const bool has_scales = type.kind == DTypeKind::quantised && type.block_length == 1;
    contents.entries.push_back({.name = tensor.name,
                                .dtype = tensor.dtype,
                                .shape = tensor.shape,
                                .offset = number,
                                .affine = has_scales ? unit : nullptr});
  }
  for (const auto& [name, reason] : listing.skipped) contents.skipped.push_back({name, reason});
  contents.metadata = origin_->link().metadata(held.reply, {.on_wait = poll});
  return {held.reply.format(), std::move(contents), std::move(originals)};
}

Held UpstreamSnapshot::current() const {
  const std::lock_guard lock(mutex_);
  return held_;
}

bool UpstreamSnapshot::adopt(const Held& held) const {
  Held earlier;  // Its call is cancelled after the lock is released.
  const std::lock_guard lock(mutex_);
  // One daemon gives two versions only for two states of the files, however alike they look.
  const bool is_replica = held.reply.daemon() != held_.reply.daemon() &&
                          portable_part(held.reply.version()) == portable_part(version_);
  if (held.reply.version() != held_.reply.version() && !is_replica) return false;
  earlier = std::exchange(held_, held);
  return true;
}

Snapshot::State UpstreamSnapshot::state() const {
  const auto now = Origin::Clock::now();
  if (now - asked_.load() >= origin_->timeout()) {
    asked_ = now;
    v1::OpenRequest request;
    request.set_checkpoint(name_);
    const auto ask = [&](const Origin::Turn& /*turn*/) {
      is_outdated_ = !adopt(origin_->link().hold(request, {.deadline = now + origin_->timeout()}));
    };
    try {
      origin_->try_once([] {}, ask);
    } catch (const Error& error) {
      if (is_unknown(error)) is_outdated_ = true;
    }
  }
  return is_outdated_ ? State::outdated : State::current;
}

void UpstreamSnapshot::renew_hold(const Poll& poll) const {
  // A replica may know the checkpoint by another path, and by other inodes.
  v1::OpenRequest replica;
  replica.set_checkpoint(name_);
  replica.set_version(std::string(portable_part(version_)));
  for (const auto& request : {about<v1::OpenRequest>(current().reply), replica}) {
    try {
      if (adopt(origin_->link().hold(request, {.on_wait = poll}))) return;
    } catch (const Error& error) {
      if (!is_unknown(error)) throw;
    }
  }
  fail(ErrorCode::changed, "{} changed, reopen the checkpoint: version {} is gone", quote(name_),
       version_);
}

/// Carries `attempt` over outages, and over to whichever replica answers after one.
void UpstreamSnapshot::persist(const Poll& poll, const Origin::Attempt& attempt) const {
  bool is_retry = false;
  origin_->persist(poll, [&](const Origin::Turn& turn) {
    try {
      // The hold has ended with its connection if this is a retry.
      if (!std::exchange(is_retry, true)) return attempt(turn);
    } catch (const Error& error) {
      if (!is_unknown(error)) throw;
    }
    renew_hold(turn.poll);
    attempt(turn);
  });
}

/// Leaves in `parts` what has not arrived, also when it throws.
void UpstreamSnapshot::fetch(std::vector<Part>& parts, std::byte* base,
                             const Origin::Turn& turn) const {
  if (parts.empty()) return;
  const Held held = current();
  auto request = about<v1::FetchRequest>(held.reply);
  request.set_narrow(true);
  request.set_stream(true);
  for (const Part& part : parts) {
    const Plan& plan = *part.plan;
    Request wanted{plan.entry->name, plan.dtype};
    if (plan.cut) wanted = {wanted.name, wanted.dtype, plan.cut->slice, plan.cut->shard};
    auto& item = *request.add_items();
    write(wanted, item);
    item.set_first(part.first);
    item.set_count(part.count);
  }

  Receiver receiver;
  std::size_t described = 0;
  std::uint64_t daemon = 0;
  {
    const AtExit keep_rest([&] { drop_elements(parts, receiver.elements_written()); });
    origin_->link().call_with_payload<v1::FetchReply>(
        Method::fetch, request, {.on_wait = turn.poll},
        [&](const auto& reply, const Payload& payload) {
          daemon = reply.daemon();
          for (const auto& header : reply.tensors()) {
            const Part& part = parts.at(described++);
            receiver.expect(header, part.plan->dtype, part.count, base + part.offset);
          }
          for (const Bytes bytes : payload.data) receiver.feed(bytes);
          if (!payload.data.empty()) turn.progressed();
        });
  }
  if (!parts.empty()) fail(ErrorCode::internal, "the origin sent too few bytes");
  // The hold ended with the daemon that gave it.
  if (daemon != held.reply.daemon()) renew_hold(turn.poll);
}

void UpstreamSnapshot::read(Parts parts, std::byte* out, const Poll& poll) const {
  std::vector<Part> rest = split_at_blocks(parts);
  persist(poll, [&](const Origin::Turn& turn) { fetch(rest, out, turn); });
}

void UpstreamSnapshot::verify(const Poll& poll) const {
  persist(poll, [&](const Origin::Turn& turn) {
    origin_->link().verify(current().reply, {.on_wait = turn.poll});
  });
}

}  // namespace tensord
