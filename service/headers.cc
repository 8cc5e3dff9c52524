#include "service/headers.h"

#include "store/os/frame.h"

namespace tensord {
namespace {

/// Few enough headers that a reply stays small, and the caller reads one while the next is made.
constexpr std::size_t kHeaderBytes = 64 << 10;

}  // namespace

Headers::Headers(Call& call, const std::string& version) : call_(call) {
  message_.set_version(version);
  message_.set_daemon(call.service.id());
}

v1::FetchReply::Header& Headers::add(const std::string& name, DType dtype, const Shape& shape,
                                     const Place& place) {
  if (bytes_ >= kHeaderBytes) send({}, false);
  const bool is_placed = place.placement.segment || place.file != nullptr;
  const int number = is_placed ? number_of(place) : 0;
  auto& header = *message_.add_tensors();
  header.set_name(name);
  header.mutable_dtype()->assign(to_string(dtype));
  header.mutable_shape()->Add(shape.begin(), shape.end());
  bytes_ += name.size() + 8 * (shape.size() + 2);
  header.set_segment(number);
  header.set_offset(place.placement.offset);
  return header;
}

/// Of the place's segment or file in this reply, to which it is added if need be. If there is no
/// room for its descriptor, a new reply is begun.
int Headers::number_of(const Place& place) {
  const Segment* segment = place.placement.segment.get();
  const std::uint64_t id = segment != nullptr ? segment->id() : place.file->id();
  for (int number = message_.segments_size(); number-- > 0;) {
    if (message_.segments(number).id() == id) return number;
  }
  const bool is_on_gpu = segment != nullptr && segment->gpu() != nullptr;
  const std::size_t count = is_on_gpu ? 2 : 1;
  if (descriptors_.size() + count > kMaxDescriptors ||
      !reservation_.try_grow(descriptors_amount(count))) {
    if (!descriptors_.empty()) send({}, false);
    reservation_.grow(descriptors_amount(count));
  }
  auto& added = *message_.add_segments();
  added.set_id(id);
  added.set_size(segment != nullptr ? segment->size() : place.file->bytes().size());
  descriptors_.push_back(segment != nullptr ? lend(segment->file(), call_.caller.id)
                                            : place.file->descriptor().reopen());
  if (is_on_gpu) descriptors_.push_back(segment->gpu_memory().duplicate());
  return message_.segments_size() - 1;
}

void Headers::add_skipped(const Index& index, const Filter& filter) {
  for (const SkippedEntry& entry : index.contents().skipped) {
    if (!passes(filter, entry.name)) continue;
    if (bytes_ >= kHeaderBytes) send({}, false);
    bytes_ += write(entry, *message_.add_skipped()) + 8;
  }
}

void Headers::send(OwnedBytes data, bool is_last) {
  call_.exchange.send(
      {message_.SerializeAsString(), std::move(data), std::exchange(descriptors_, {}), is_last});
  reservation_.release();
  message_.clear_tensors();
  message_.clear_segments();
  message_.clear_skipped();
  bytes_ = 0;
}

}  // namespace tensord
