#include "service/pins.h"

#include <algorithm>

#include "store/base/fail.h"
#include "store/base/text.h"
#include "store/cache/share.h"

namespace tensord {

template <typename Change>
void Pins::update(const Change& change) {
  std::map<Pin, Entry> before;  // What they alone keep is let go after the lock.
  const std::lock_guard lock(mutex_);
  before = entries_;
  change();
  std::erase_if(entries_, [](const auto& item) {
    return !item.second.is_configured && !item.second.is_commanded;
  });
  std::set<const Segment*> counted;
  std::uint64_t bytes = 0;
  for (const auto& [pin, entry] : entries_) {
    if (!entry.kept) continue;
    for (const auto& segment : entry.kept->segments) {
      if (counted.insert(segment.get()).second) bytes += segment->size();
    }
  }
  store_.cache.set_pinned_bytes(bytes);
}

std::shared_ptr<const Pins::Kept> Pins::build(const Opened& opened, const Pin& pin,
                                              const Monitor& monitor) {
  const std::vector<Plan> plans = make_plans(opened.snapshot->index(), {.dtype = pin.dtype});
  const Reservation for_plans(Expense::requests, bytes_amount(plans.size() * kBytesPerResult));
  std::set<std::shared_ptr<Segment>> segments;
  for (const Place& place : share(opened.snapshot, store_.cache, plans, Use::batch, monitor)) {
    if (place.placement.segment) segments.insert(place.placement.segment);
  }
  return std::make_shared<Kept>(
      Kept{opened, {segments.begin(), segments.end()}, cached_size(*opened.snapshot, plans)});
}

std::uint64_t Pins::add(const Pin& pin, const Monitor& monitor) {
  const auto kept = build(store_.catalog.open(pin.checkpoint, "", {monitor.poll}), pin, monitor);
  update([&] {
    entries_[pin].is_commanded = true;
    entries_[pin].kept = kept;
  });
  return kept->result_bytes;
}

void Pins::remove(const std::string& checkpoint, const Poll& poll) {
  const auto remove_if = [&](const auto& is_meant) {
    std::size_t count = 0;
    update([&] { count = std::erase_if(entries_, is_meant); });
    return count > 0;
  };
  if (remove_if([&](const auto& item) { return item.first.checkpoint == checkpoint; })) return;
  const Opened opened = store_.catalog.open(checkpoint, "", {poll});
  if (remove_if([&](const auto& item) {
        const Kept* kept = item.second.kept.get();
        return kept &&
               (kept->opened.name == opened.name || kept->opened.snapshot == opened.snapshot);
      })) {
    return;
  }
  fail(ErrorCode::invalid_argument, "{} is not pinned", quote(checkpoint));
}

void Pins::configure(const std::vector<Pin>& pins) {
  update([&] {
    for (auto& [pin, entry] : entries_) entry.is_configured = false;
    for (const Pin& pin : pins) entries_[pin].is_configured = true;
  });
}

void Pins::restore(const Listing& listing) {
  auto kept = std::make_shared<Kept>();
  for (const std::uint64_t id : listing.segments) {
    if (auto segment = store_.cache.use_segment(id)) kept->segments.push_back(std::move(segment));
  }
  update([&] { entries_[listing.pin] = {listing.is_configured, !listing.is_configured, kept}; });
}

bool Pins::follow(const Pin& pin, const Poll& poll, const Report& report) {
  // The pin may be removed at any moment.
  const auto change = [&](const std::function<void(Entry&)>& action) {
    update([&] {
      if (const auto found = entries_.find(pin); found != entries_.end()) action(found->second);
    });
  };
  const auto keeps = [&](const Snapshot* snapshot) {
    const std::lock_guard lock(mutex_);
    const auto found = entries_.find(pin);
    return found == entries_.end() ||
           (found->second.kept && found->second.kept->opened.snapshot.get() == snapshot);
  };
  try {
    const Opened opened = store_.catalog.open(pin.checkpoint, "", {poll});
    if (keeps(opened.snapshot.get())) return false;
    // No new worker wants the earlier version, so it need not stand in the way. What was restored
    // may be of this very version, and is let go only if it does.
    if (!keeps(nullptr)) change([](Entry& entry) { entry.kept.reset(); });
    const auto kept = build(opened, pin, {poll});
    change([&](Entry& entry) { entry = {entry.is_configured, entry.is_commanded, kept}; });
    report(
        pin,
        fmt::format("version {}, {}", opened.snapshot->version(), human_bytes(kept->result_bytes)),
        /*is_trouble=*/false);
    return true;
  } catch (const Error& error) {
    if (error.code() == ErrorCode::cancelled) throw;
    const bool lets_go =
        is_absent(error) || (error.code() == ErrorCode::out_of_memory && keeps(nullptr));
    bool is_news = false;
    change([&](Entry& entry) {
      if (lets_go) entry.kept.reset();
      is_news = std::exchange(entry.trouble, to_string(error.code())) != to_string(error.code());
    });
    if (is_news) report(pin, error.what(), /*is_trouble=*/true);
    return is_news;
  }
}

bool Pins::follow(const Poll& poll, const Report& report) {
  const PollScope scope(poll);
  bool has_changed = false;
  for (const Listing& listing : list()) has_changed |= follow(listing.pin, poll, report);
  return has_changed;
}

std::vector<Pins::Listing> Pins::list() const {
  std::vector<Listing> all;
  const std::lock_guard lock(mutex_);
  for (const auto& [pin, entry] : entries_) {
    all.push_back({pin, !entry.is_commanded});
    if (!entry.kept) continue;
    if (const auto& snapshot = entry.kept->opened.snapshot)
      all.back().content_key = snapshot->content_key();
    for (const auto& segment : entry.kept->segments) all.back().segments.push_back(segment->id());
  }
  return all;
}

}  // namespace tensord
