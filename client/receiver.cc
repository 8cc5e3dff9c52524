#include "client/receiver.h"

#include <algorithm>

#include "store/base/fail.h"
#include "store/tensor/convert.h"

namespace tensord {

void Receiver::expect(const v1::FetchReply::Header& header, DType dtype, std::int64_t count,
                      std::byte* out) {
  const DType sent = header.sent_dtype().empty() ? dtype : parse_dtype(header.sent_dtype());
  if (!can_convert(sent, dtype) || count % info(sent).block_length != 0) {
    fail(ErrorCode::unsupported, "the daemon sent {}, which this client cannot make {} of",
         to_string(sent), to_string(dtype));
  }
  if (count > 0) targets_.push_back({sent, dtype, count, out});
}

std::size_t Receiver::write(Bytes bytes) {
  Target& target = targets_.front();
  const DTypeInfo& sent = info(target.sent);
  const std::int64_t count =
      std::min(std::ssize(bytes) / sent.block_bytes * sent.block_length, target.left);
  convert(target.sent, bytes.data(), target.dtype, target.out, count);
  const std::size_t used = byte_size(target.sent, count);
  target.out += byte_size(target.dtype, count);
  written_ += count;
  if ((target.left -= count) == 0) targets_.pop_front();
  return used;
}

void Receiver::feed(Bytes bytes) {
  while (!bytes.empty()) {
    if (targets_.empty()) fail(ErrorCode::internal, "the daemon sent too many bytes");
    const std::size_t block = info(targets_.front().sent).block_bytes;
    if (partial_block_.empty() && bytes.size() >= block) {
      bytes = bytes.subspan(write(bytes));
      continue;
    }
    const Bytes more = bytes.first(std::min(bytes.size(), block - partial_block_.size()));
    partial_block_.insert(partial_block_.end(), more.begin(), more.end());
    bytes = bytes.subspan(more.size());
    if (write(partial_block_) > 0) partial_block_.clear();
  }
}

}  // namespace tensord
