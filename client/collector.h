#pragma once

#include <vector>

#include "client/link.h"
#include "client/receiver.h"

namespace tensord {

TensorInfo describe(const v1::FetchReply::Header& header);

/// Turns the replies to a Fetch into tensors. It maps them if the daemon can share memory with this
/// process and has chosen to, and otherwise receives their bytes into private memory.
class Collector {
 public:
  Collector(Link& link, Mapper::Options options)
      : mapper_(link.shares_memory() ? &link.mapper() : nullptr), options_(options) {}

  void take(const v1::FetchReply& reply, const Payload& payload) {
    mapper_ != nullptr && !reply.has_bytes() ? map(reply, payload) : receive(reply, payload);
  }

  /// Forgets the replies so far.
  void restart() {
    receiver_ = {};
    tensors_.clear();
  }

  std::vector<Tensor> finish();

 private:
  void add(TensorInfo tensor, std::shared_ptr<std::byte> data);
  void map(const v1::FetchReply& reply, const Payload& payload);
  void receive(const v1::FetchReply& reply, const Payload& payload);

  Mapper* const mapper_;
  const Mapper::Options options_;
  Receiver receiver_;
  std::vector<Tensor> tensors_;
};

}  // namespace tensord
