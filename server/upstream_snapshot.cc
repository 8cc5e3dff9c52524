#include "server/upstream_snapshot.h"

#include <thread>
#include <unordered_map>

#include "client/receiver.h"
#include "store/os/wait.h"
#include "store/tensor/fail.h"
#include "store/tensor/text.h"

namespace tensord {
namespace {

using Clock = std::chrono::steady_clock;

template <typename Request>
Request about(const Held& held) {
  Request request;
  request.set_checkpoint(held.reply.checkpoint());
  request.set_version(held.reply.version());
  return request;
}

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

}  // namespace

bool is_outage(const Error& error) {
  return error.code() == ErrorCode::unavailable || error.code() == ErrorCode::deadline_exceeded;
}

UpstreamSnapshot::UpstreamSnapshot(std::shared_ptr<Link> origin, std::string name, Held held,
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
  std::unordered_map<std::string, std::uint32_t> numbers;
  origin_->call<v1::ListTensorsReply>(
      Method::list_tensors, about<v1::ListTensorsRequest>(held), {.on_wait = poll},
      [&](const auto& reply) {
        for (const auto& tensor : reply.tensors()) {
          const std::uint32_t number = contents.entries.size();
          numbers.emplace(tensor.name(), number);
          originals.push_back(tensor.alias_of().empty() ? number : numbers.at(tensor.alias_of()));
          const DType dtype = parse_dtype(tensor.dtype());
          // The origin applies a PyTorch tensor's scales. Here it matters only that it has some.
          const bool has_scales =
              info(dtype).kind == DTypeKind::quantised && info(dtype).block_length == 1;
          contents.entries.push_back({.name = tensor.name(),
                                      .dtype = dtype,
                                      .shape = {tensor.shape().begin(), tensor.shape().end()},
                                      .offset = number,
                                      .affine = has_scales ? unit : nullptr});
        }
        for (const auto& skipped : reply.skipped()) {
          contents.skipped.push_back({skipped.name(), skipped.reason()});
        }
      });
  origin_->call<v1::MetadataReply>(Method::get_metadata, about<v1::CheckpointRef>(held),
                                   {.on_wait = poll}, [&](const auto& reply) {
                                     for (const auto& pair : reply.pairs())
                                       contents.metadata[pair.key()] += pair.value();
                                   });
  return {held.reply.format(), std::move(contents), std::move(originals)};
}

Held UpstreamSnapshot::current() const {
  const std::lock_guard lock(mutex_);
  return held_;
}

bool UpstreamSnapshot::adopt(const Held& held) const {
  Held earlier;
  const std::lock_guard lock(mutex_);
  // One daemon gives two versions only for two states of the files, however alike they look.
  const bool is_replica = held.reply.daemon() != held_.reply.daemon() &&
                          portable_part(held.reply.version()) == portable_part(version_);
  if (held.reply.version() != held_.reply.version() && !is_replica) return false;
  earlier = std::exchange(held_, held);
  is_gone_ = false;
  return true;
}

void UpstreamSnapshot::find_replica(const Poll& poll) const {
  v1::OpenRequest request;
  request.set_checkpoint(name_);
  request.set_version(std::string(portable_part(version_)));
  if (!adopt(origin_->hold(request, {.on_wait = poll}))) {
    fail(ErrorCode::changed, "{} changed, reopen the checkpoint", quote(name_));
  }
}

/// Leaves in `parts` what has not arrived, also when it throws.
void UpstreamSnapshot::fetch(std::vector<Part>& parts, std::byte* base, const Poll& poll) const {
  const Held held = current();
  auto request = about<v1::FetchRequest>(held);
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
    origin_->call_with_payload<v1::FetchReply>(
        Method::fetch, request, {.on_wait = poll}, [&](const auto& reply, const Payload& payload) {
          daemon = reply.daemon();
          for (const auto& header : reply.tensors()) {
            const Part& part = parts.at(described++);
            receiver.expect(header, part.plan->dtype, part.count, base + part.offset);
          }
          for (const Bytes bytes : payload.data) receiver.feed(bytes);
        });
  }
  if (!parts.empty()) fail(ErrorCode::internal, "the origin sent too few bytes");
  // The hold ended with the daemon that gave it.
  if (daemon != held.reply.daemon()) {
    adopt(origin_->hold(about<v1::OpenRequest>(held), {.on_wait = poll}));
  }
}

void UpstreamSnapshot::read(Parts parts, std::byte* out, const Poll& poll) const {
  std::vector<Part> rest(parts.begin(), parts.end());
  for (Part& part : rest) part.offset -= parts[0].offset;
  auto deadline = Clock::now() + kOutageLimit;
  for (bool needs_replica = false; !rest.empty();) {
    const std::uint64_t reached = rest[0].offset;
    bool is_seeking = needs_replica;
    try {
      if (needs_replica) find_replica(poll);
      is_seeking = needs_replica = false;
      fetch(rest, out, poll);
    } catch (const Error& error) {
      if (rest.empty()) return;
      if (rest[0].offset != reached) deadline = Clock::now() + kOutageLimit;
      // Another replica may know the checkpoint by another path, and by other inodes.
      const bool is_unknown = error.code() == ErrorCode::changed ||
                              error.code() == ErrorCode::checkpoint_not_found ||
                              error.code() == ErrorCode::permission_denied;
      if (is_unknown && is_seeking) is_gone_ = true;
      if ((is_unknown ? is_seeking : !is_outage(error)) || Clock::now() > deadline) {
        fail(error.code(), "upstream: {}", error.what());
      }
      needs_replica |= is_unknown;
      if (!is_unknown) std::this_thread::sleep_for(std::chrono::milliseconds(200));
      poll();
    }
  }
}

void UpstreamSnapshot::verify(const Poll& poll) const {
  origin_->ask<v1::Empty>(Method::verify, about<v1::CheckpointRef>(current()), {.on_wait = poll});
}

}  // namespace tensord
