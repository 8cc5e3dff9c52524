#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <vector>

#include "proto/messages.h"
#include "store/base/bytes.h"

namespace tensord {

/// Splits the data of a Fetch, which is all its tensors one after another, back into tensors.
class Receiver {
 public:
  using Sink = std::function<void(Bytes)>;

  /// The next tensor has `size` bytes, which `sink` gets in order, in multiples of `block_bytes`.
  void expect(std::uint64_t size, std::size_t block_bytes, Sink sink);

  /// The next tensor has `count` elements, to be written at `out` as `dtype`. They are widened if
  /// `header` says that the daemon sends a narrower dtype.
  void expect(const v1::FetchReply::Header& header, DType dtype, std::int64_t count,
              std::byte* out);

  /// Takes the stream's next bytes, which may end anywhere.
  void feed(Bytes bytes);

  bool is_complete() const { return targets_.empty(); }
  /// Throws unless is_complete().
  void finish() const;
  std::int64_t elements_written() const { return written_; }

 private:
  struct Target {
    std::uint64_t bytes_left;
    std::size_t block_bytes;
    Sink sink;
  };

  /// Passes on the whole blocks in `bytes` that belong to the first target, and returns their size.
  std::size_t deliver(Bytes bytes);

  std::deque<Target> targets_;
  std::vector<std::byte> partial_block_;
  std::int64_t written_ = 0;
};

}  // namespace tensord
