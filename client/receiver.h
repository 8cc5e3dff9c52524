#pragma once

#include <cstdint>
#include <deque>
#include <vector>

#include "proto/messages.h"
#include "store/base/bytes.h"

namespace tensord {

/// Puts the data of a Fetch where it belongs, and widens what was sent narrow.
class Receiver {
 public:
  /// The next `count` elements in the stream are those of `header`, to be written at `out`.
  void expect(const v1::FetchReply::Header& header, DType dtype, std::int64_t count,
              std::byte* out);

  /// Takes the stream's next bytes, which may end anywhere.
  void feed(Bytes bytes);

  bool is_complete() const { return targets_.empty(); }
  std::int64_t elements_written() const { return written_; }

 private:
  struct Target {
    DType sent;
    DType dtype;
    std::int64_t left;
    std::byte* out;
  };

  /// Converts as many whole blocks as belong to the first target, and returns their size.
  std::size_t write(Bytes bytes);

  std::deque<Target> targets_;
  std::vector<std::byte> partial_block_;
  std::int64_t written_ = 0;
};

}  // namespace tensord
