#pragma once

#include <atomic>
#include <cstdint>
#include <span>

#include "store/base/unique_id.h"
#include "store/format/index.h"

namespace tensord {

/// A stream of decoded bytes, such as a compressed zip member, which is quick to read forwards and
/// slow to read in any other order. An entry's offset and strides address the decoded bytes.
class ByteStream : public Unpacker {
 public:
  /// Decodes out.size() bytes from `start`. Several threads may call it at once.
  virtual void copy(std::uint64_t start, std::span<std::byte> out) const = 0;

  void read(const Entry& entry, const Box& box, std::byte* out) const final;

 protected:
  /// Goes into the keys of what this stream puts on the shelf, to tell them from other streams'.
  const std::uint64_t serial_ = unique_id();

 private:
  mutable Turns<int> slab_turns_;
  /// The size that the last slab was given.
  mutable std::atomic<std::int64_t> slab_bytes_ = 0;
};

}  // namespace tensord
