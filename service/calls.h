// The handlers behind Service::call, and what they share.
#pragma once

#include "proto/messages.h"
#include "service/service.h"
#include "store/cache/share.h"
#include "store/os/heap_meter.h"

namespace tensord {

/// A call under way.
struct Call {
  Service& service;
  const Caller& caller;
  Exchange& exchange;
  const Poll poll = [this] { exchange.poll(); };
  /// The bytes of tensors delivered, in any way.
  std::uint64_t served = 0;
  /// For its request and its plans.
  HeapMeter memory{};

  Monitor monitor() const {
    return {.poll = poll, .has_gone = [this] { return exchange.has_gone(); }};
  }

  Cache& cache() const { return service.store().cache; }
  Catalog& catalog() const { return service.store().catalog; }

  template <typename Request>
  Opened open(const Request& request) const {
    return catalog().open(request.checkpoint(), request.version(), {poll});
  }

  void finish(const google::protobuf::MessageLite& message) const {
    exchange.send({.message = message.SerializeAsString(), .is_last = true});
  }
};

/// Sends a list of any length as messages of moderate size.
template <typename Message>
class Pages {
 public:
  /// Every page starts as a copy of `blank`.
  explicit Pages(const Call& call, Message blank = {})
      : call_(call), blank_(std::move(blank)), page_(blank_) {}

  /// The page on which to put an item with `bytes` of text.
  Message& add(std::size_t bytes) {
    constexpr std::size_t kPageBytes = 128 << 10;
    constexpr std::size_t kItemBytes = 32;
    if (bytes_ >= kPageBytes) {
      call_.exchange.send({page_.SerializeAsString()});
      page_.CopyFrom(blank_);
      bytes_ = 0;
    }
    bytes_ += bytes + kItemBytes;
    return page_;
  }

  void finish() { call_.finish(page_); }

 private:
  const Call& call_;
  const Message blank_;
  Message page_;
  std::size_t bytes_ = 0;
};

/// Returns the bytes of text in the message.
std::size_t write(const SkippedEntry& entry, v1::ListTensorsReply::Skipped& message);

// tensor_calls.cc
void get(Call& call, const v1::GetRequest& request);
void fetch(Call& call, const v1::FetchRequest& request);
void digest(Call& call, const v1::DigestRequest& request);
void warm(Call& call, const v1::FetchRequest& request);

// share_call.cc
void share(Call& call, const v1::ShareRequest& request);

// checkpoint_calls.cc
void open(Call& call, const v1::OpenRequest& request);
void list_tensors(Call& call, const v1::ListTensorsRequest& request);
void get_metadata(Call& call, const v1::CheckpointRef& request);
void verify(Call& call, const v1::CheckpointRef& request);
void list_checkpoints(Call& call, const v1::ListCheckpointsRequest& request);
void load(Call& call, const v1::LoadRequest& request);

// daemon_calls.cc
void list_files(Call& call, const v1::Empty& request);
void get_stats(Call& call, const v1::Empty& request);
void unload(Call& call, const v1::CheckpointRef& request);
void evict(Call& call, const v1::CheckpointRef& request);
void pin(Call& call, const v1::PinRequest& request);
void unpin(Call& call, const v1::CheckpointRef& request);
void reload(Call& call, const v1::Empty& request);
void list_clients(Call& call, const v1::Empty& request);

}  // namespace tensord
