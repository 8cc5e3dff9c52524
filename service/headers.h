#pragma once

#include "service/calls.h"
#include "store/cache/share.h"

namespace tensord {

/// Gathers the headers of a Fetch, with the descriptors that they refer to, into replies.
class Headers {
 public:
  Headers(Call& call, const std::string& version);

  /// `place` is empty for a tensor whose bytes are sent.
  v1::FetchReply::Header& add(const std::string& name, DType dtype, const Shape& shape,
                              const Place& place = {});

  /// Tells a caller who expects places that it gets bytes.
  void mark_as_bytes() { message_.set_has_bytes(true); }

  /// The two answers to a caller who asks for a GPU.
  void mark_as_on_gpu() { message_.set_is_on_gpu(true); }
  void decline(const std::string& reason) { message_.set_declined(reason); }

  void add_skipped(const Index& index, const Filter& filter);

  /// Sends the headers gathered so far, with `data`.
  void send(OwnedBytes data, bool is_last);

 private:
  int number_of(const Place& place);

  Call& call_;
  v1::FetchReply message_;
  Reservation reservation_{Expense::buffers};
  std::vector<Fd> descriptors_;
  std::size_t bytes_ = 0;
};

}  // namespace tensord
