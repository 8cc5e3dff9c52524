#include "store/cache/segment.h"

#include "store/base/unique_id.h"

namespace tensord {

std::uint64_t Manifest::segment_size() const {
  // A last huge page is several times faster to fill and to map than its small pages, and is
  // worth a little waste.
  const std::uint64_t huge = round_up(end, kHugePage);
  return huge - end <= end / 25 ? huge : round_up(end, page_size());
}

std::vector<Extent> Manifest::extents() const {
  std::vector<Extent> all(plans.size());
  for (std::size_t i = 0; i < plans.size(); ++i)
    all[i] = {offsets[i], offsets[i] + plans[i].bytes()};
  return all;
}

Segment::Segment(std::shared_ptr<const Manifest> manifest)
    : id_(unique_id()),
      size_(manifest->segment_size()),
      extents_(manifest->extents()),
      owner_(manifest->snapshot->owner()),
      manifest_(std::move(manifest)) {}

std::shared_ptr<const Manifest> Segment::manifest() {
  const std::lock_guard lock(mutex_);
  return manifest_;
}

bool Segment::claim() {
  const std::lock_guard lock(mutex_);
  return std::exchange(manifest_, nullptr) != nullptr;
}

void Segment::publish(Fd sealed, std::uint64_t huge_bytes) {
  file_ = std::move(sealed);
  huge_bytes_ = huge_bytes;
  settle(State::ready);
}

void Segment::abandon() { settle(State::abandoned); }

void Segment::settle(State state) {
  const std::lock_guard lock(mutex_);
  state_ = state;
  settled_.notify_all();
}

bool Segment::wait(const Poll& poll) {
  std::unique_lock lock(mutex_);
  wait_polling(settled_, lock, poll, [&] { return state_ != State::pending; });
  return state_ == State::ready;
}

}  // namespace tensord
