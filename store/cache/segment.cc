#include "store/cache/segment.h"

#include "store/base/unique_id.h"

namespace tensord {

std::uint64_t Manifest::segment_size() const {
  if (home.gpu != nullptr) return round_up(end, home.gpu->granularity());
  // A last huge page is several times faster to fill and to map than its small pages, and is
  // worth a little waste.
  const std::uint64_t huge = round_up(end, kHugePage);
  return huge - end <= end / 25 ? huge : round_up(end, page_size());
}

Description Manifest::describe(std::shared_ptr<const Provenance> provenance) const {
  Description description{
      .id = unique_id(), .size = segment_size(), .provenance = std::move(provenance), .home = home};
  description.keys.reserve(plans.size());
  description.extents.reserve(plans.size());
  for (std::size_t i = 0; i < plans.size(); ++i) {
    description.keys.push_back(ResultKey::of(plans[i]));
    description.extents.push_back({offsets[i], offsets[i] + plans[i].bytes()});
  }
  return description;
}

Segment::Segment(Description description, std::shared_ptr<const Manifest> manifest,
                 Reservation reservation)
    : description_(std::move(description)),
      reservation_(std::move(reservation)),
      manifest_(std::move(manifest)) {
  for (const ResultKey& key : description_.keys) dtypes_.set(static_cast<std::size_t>(key.dtype));
}

std::shared_ptr<const Manifest> Segment::manifest() {
  const std::lock_guard lock(mutex_);
  return manifest_;
}

bool Segment::claim() {
  const std::lock_guard lock(mutex_);
  return std::exchange(manifest_, nullptr) != nullptr;
}

void Segment::publish(Backing backing) {
  reservation_.note_written(size());
  const std::lock_guard lock(mutex_);
  if (state_ != State::pending) return;
  backing_ = std::move(backing);
  state_ = State::ready;
  settled_.notify_all();
}

void Segment::abandon() {
  const std::lock_guard lock(mutex_);
  if (state_ != State::pending) return;
  state_ = State::abandoned;
  settled_.notify_all();
}

bool Segment::wait(const Poll& poll) {
  std::unique_lock lock(mutex_);
  wait_polling(settled_, lock, poll, [&] { return state_ != State::pending; });
  return state_ == State::ready;
}

}  // namespace tensord
