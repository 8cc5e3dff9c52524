#include "client/receiver.h"

#include <algorithm>

#include "store/base/fail.h"
#include "store/tensor/convert.h"

namespace tensord {

void Receiver::expect(std::uint64_t size, std::size_t block_bytes, Sink sink) {
  if (size > 0) targets_.push_back({size, block_bytes, std::move(sink)});
}

void Receiver::expect(const v1::FetchReply::Header& header, DType dtype, std::int64_t count,
                      std::byte* out) {
  const DType sent = header.sent_dtype().empty() ? dtype : parse_dtype(header.sent_dtype());
  if (!can_convert(sent, dtype) || count % info(sent).block_length != 0) {
    fail(ErrorCode::unsupported, "the daemon sent {}, which this client cannot make {} of",
         to_string(sent), to_string(dtype));
  }
  expect(byte_size(sent, count), info(sent).block_bytes, [=, this](Bytes blocks) mutable {
    const std::int64_t taken =
        std::ssize(blocks) / info(sent).block_bytes * info(sent).block_length;
    convert(sent, blocks.data(), dtype, out, taken);
    out += byte_size(dtype, taken);
    written_ += taken;
  });
}

std::size_t Receiver::deliver(Bytes bytes) {
  Target& target = targets_.front();
  const std::size_t size =
      std::min(round_down(bytes.size(), target.block_bytes), target.bytes_left);
  if (size > 0) target.sink(bytes.first(size));
  if ((target.bytes_left -= size) == 0) targets_.pop_front();
  return size;
}

void Receiver::finish() const {
  if (!is_complete()) fail(ErrorCode::internal, "the daemon sent too few bytes");
}

void Receiver::feed(Bytes bytes) {
  while (!bytes.empty()) {
    if (targets_.empty()) fail(ErrorCode::internal, "the daemon sent too many bytes");
    const std::size_t block = targets_.front().block_bytes;
    if (partial_block_.empty() && bytes.size() >= block) {
      bytes = bytes.subspan(deliver(bytes));
      continue;
    }
    const Bytes more = bytes.first(std::min(bytes.size(), block - partial_block_.size()));
    partial_block_.insert(partial_block_.end(), more.begin(), more.end());
    bytes = bytes.subspan(more.size());
    if (deliver(partial_block_) > 0) partial_block_.clear();
  }
}

}  // namespace tensord
