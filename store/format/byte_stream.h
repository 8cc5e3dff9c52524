#pragma once

#include <cstdint>
#include <mutex>
#include <span>

#include "store/base/unique_id.h"
#include "store/format/index.h"

namespace tensord {

/// Bytes that are cheap to decode in ascending order, and dear in any other.
/// An entry's offset and strides address the decoded bytes.
class ByteStream : public Unpacker {
 public:
  /// Decodes out.size() bytes from `start`. Several threads may call it at once.
  virtual void copy(std::uint64_t start, std::span<std::byte> out) const = 0;

  void read(const Entry& entry, const Box& box, std::byte* out) const final;

 protected:
  /// Sets this stream's things on the shelf apart from all others.
  const std::uint64_t serial_ = unique_id();

 private:
  mutable std::mutex slab_mutex_;
};

}  // namespace tensord
