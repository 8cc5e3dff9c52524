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
  /// `gpu` is the one that the request names, if any.
  Collector(Link& link, Mapper::Options options, const Gpu* gpu)
      : link_(link), options_(options), gpu_(gpu) {}

  void take(const v1::FetchReply& reply, const Payload& payload);

  /// Forgets the replies so far.
  void restart() {
    receiver_ = {};
    tensors_.clear();
    declined_.clear();
  }

  /// Throws a GpuError if the daemon has declined to use the GPU.
  std::vector<Tensor> finish();

 private:
  void add(TensorInfo tensor, std::shared_ptr<std::byte> data);
  void map(const v1::FetchReply& reply, const Payload& payload);
  void receive(const v1::FetchReply& reply, const Payload& payload);

  Link& link_;
  const Mapper::Options options_;
  const Gpu* const gpu_;
  Receiver receiver_;
  std::vector<Tensor> tensors_;
  std::string declined_;
};

}  // namespace tensord
