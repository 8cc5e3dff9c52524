#include "store/cache/residents.h"

#include <algorithm>
#include <boost/unordered/unordered_flat_map.hpp>

namespace tensord {
namespace {

/// How many results are looked up for each hold of the lock.
constexpr std::size_t kResultsAtOnce = 2048;
constexpr std::size_t kHeldAtOnce = 16;
constexpr Amount kAll{kBoundless, kBoundless};

}  // namespace

/// The results of one version. It lasts as long as any of its segments.
struct Residents::Results {
  struct Slot {
    List::iterator resident;
    std::uint64_t offset;
    bool is_asked_for = false;
  };

  struct Table {
    boost::unordered_flat_map<ResultKey, Slot> slots{};
    std::uint64_t single_bytes = 0;
  };

  std::size_t segments = 0;
  std::map<Home, Table> by_home{};
};

struct Residents::Resident {
  enum class Seen { not_since_use, held, unused };

  std::shared_ptr<Segment> segment;
  /// The same segment under a count of its own, which Placements share.
  std::shared_ptr<Segment> uses;
  std::shared_ptr<Results> results;
  Reservation tables;
  std::int64_t table_bytes;
  std::uint64_t last_use = 0;
  Seen seen = Seen::not_since_use;

  const std::string& version() const { return segment->description().provenance->content_key; }
  bool is_placed() const {
    return uses.use_count() > 1 || segment->state() != Segment::State::ready;
  }
  /// The least that its eviction frees. Tiny results take less than their keys.
  Amount size() const {
    return {std::max<std::int64_t>(segment->size(), table_bytes - 2 * page_size()), 1};
  }
};

/// A resident as it was at one moment.
struct Residents::Look {
  explicit Look(const Resident& resident)
      : id(resident.segment->id()),
        last_use(resident.last_use),
        size(resident.size()),
        bytes(resident.segment->size()),
        segment(resident.segment) {}

  bool still_holds(const Resident& now) const { return now.last_use == last_use; }

  std::uint64_t id;
  std::uint64_t last_use;
  Amount size;
  std::uint64_t bytes;
  std::weak_ptr<const Segment> segment;
};

Residents::Residents() = default;
Residents::~Residents() = default;

std::shared_ptr<Segment> Residents::use(List::iterator resident) {
  const bool was_held = resident->seen == Resident::Seen::held;
  others_.splice(others_.end(), was_held ? held_ : others_, resident);
  resident->seen = Resident::Seen::not_since_use;
  resident->last_use = ++clock_;
  return resident->uses;
}

std::shared_ptr<Segment> Residents::use(std::uint64_t id) {
  const Lock lock(mutex_);
  const auto found = by_id_.find(id);
  return found == by_id_.end() ? nullptr : use(found->second);
}

void Residents::find(const std::string& version, Home home, std::span<const Plan* const> plans,
                     Use use, std::span<Placement> placements) {
  for (std::size_t first = 0; first < plans.size(); first += kResultsAtOnce) {
    if (first > 0) poll_thread();
    const Lock lock(mutex_);
    const auto known = results_.find(version);
    if (known == results_.end()) return;
    Results::Table& results = known->second.lock()->by_home[home];
    for (std::size_t i = first; i < std::min(first + kResultsAtOnce, plans.size()); ++i) {
      if (placements[i].segment) continue;
      const Plan& plan = *plans[i];
      auto found = results.slots.find(ResultKey::of(plan));
      std::uint64_t within = 0;
      if (found == results.slots.end() && plan.cut && plan.flat_start()) {
        within = byte_size(plan.dtype, *plan.flat_start());
        if (within % home.alignment() == 0) found = results.slots.find({plan.number, plan.dtype});
      }
      if (found == results.slots.end()) continue;
      Results::Slot& slot = found->second;
      if (use == Use::run && !std::exchange(slot.is_asked_for, true)) {
        results.single_bytes += plan.bytes();
      }
      placements[i] = {this->use(slot.resident), slot.offset + within};
    }
  }
}

bool Residents::contains(const std::string& version) const {
  const Lock lock(mutex_);
  return results_.contains(version);
}

bool Residents::contains(const std::string& version, Home home, const Plan& plan) const {
  const Lock lock(mutex_);
  const auto known = results_.find(version);
  return known != results_.end() &&
         known->second.lock()->by_home[home].slots.contains(ResultKey::of(plan));
}

std::uint64_t Residents::single_bytes(const std::string& version, Home home) const {
  const Lock lock(mutex_);
  const auto known = results_.find(version);
  return known == results_.end() ? 0 : known->second.lock()->by_home[home].single_bytes;
}

std::shared_ptr<Segment> Residents::add(const std::shared_ptr<Segment>& segment,
                                        Reservation tables) {
  const Description& description = segment->description();
  const std::string& version = description.provenance->content_key;
  std::shared_ptr<Segment> uses(std::make_shared<std::shared_ptr<Segment>>(segment), segment.get());
  const std::int64_t table_bytes = tables.amount().bytes;

  const Lock lock(mutex_);
  std::shared_ptr<Results> results = results_[version].lock();
  if (!results) results_[version] = results = std::make_shared<Results>();
  ++results->segments;
  retired_.erase(version);
  const auto resident = others_.insert(
      others_.end(), {segment, std::move(uses), results, std::move(tables), table_bytes});
  by_id_.emplace(segment->id(), resident);
  auto& slots = results->by_home[description.home].slots;
  for (std::size_t i = 0; i < description.keys.size(); ++i) {
    slots.emplace(description.keys[i], Results::Slot{resident, description.extents[i].begin});
  }
  Totals& totals = totals_[segment->gpu()];
  ++totals.segments;
  totals.bytes += segment->size();
  return use(resident);
}

bool Residents::remove_if(std::uint64_t id, const Choice& choice) {
  List removed;
  Lock lock(mutex_);
  const auto found = by_id_.find(id);
  if (found == by_id_.end() || !choice(*found->second)) return false;
  Resident& resident = *found->second;
  Results& results = *resident.results;
  if (--results.segments == 0) {
    results_.erase(resident.version());
    retired_.erase(resident.version());
  } else {
    auto& slots = results.by_home[resident.segment->description().home].slots;
    for (const ResultKey& key : resident.segment->description().keys) {
      const auto slot = slots.find(key);
      if (slot != slots.end() && &*slot->second.resident == &resident) slots.erase(slot);
    }
  }
  Totals& totals = totals_[resident.segment->gpu()];
  --totals.segments;
  totals.bytes -= resident.segment->size();
  totals.evictions += resident.segment->state() == Segment::State::ready ? 1 : 0;
  removed.splice(removed.end(), resident.seen == Resident::Seen::held ? held_ : others_,
                 found->second);
  by_id_.erase(found);
  lock.unlock();
  // Someone may be having a look at the segment, for an instant that nobody should wait for.
  const std::weak_ptr<Segment> seen = resident.segment;
  removed.clear();
  if (const auto segment = seen.lock()) segment->reservation().release();
  return true;
}

void Residents::remove_abandoned(std::uint64_t id) {
  remove_if(id, [](const Resident& r) { return r.segment->state() == Segment::State::abandoned; });
}

void Residents::ask_kernel(const std::vector<Look>& looks, Lock& lock) {
  if (looks.empty()) return;
  lock.unlock();
  std::vector<bool> are_held;
  for (const Look& look : looks) {
    const auto segment = look.segment.lock();
    are_held.push_back(segment && is_held(segment->file()));
  }
  lock.lock();
  // Backwards, so that those which return to the front keep their order.
  for (std::size_t i = looks.size(); i-- > 0;) {
    const auto found = by_id_.find(looks[i].id);
    if (found == by_id_.end() || !looks[i].still_holds(*found->second)) continue;
    const List::iterator resident = found->second;
    const bool was_held = resident->seen == Resident::Seen::held;
    // Another thread may have asked since, and a segment that is unused stays so.
    if (resident->seen == Resident::Seen::unused || (was_held && are_held[i])) continue;
    resident->seen = are_held[i] ? Resident::Seen::held : Resident::Seen::unused;
    if (are_held[i]) {
      held_.splice(held_.end(), others_, resident);
    } else if (was_held) {
      others_.splice(others_.begin(), held_, resident);
    }
  }
}

/// Asks after the next `count` of the held segments, which take turns.
void Residents::look_at_held(std::size_t count, const Choice& choice, Lock& lock) {
  std::vector<Look> looks;
  auto next = held_.begin();
  for (; next != held_.end() && looks.size() < count; ++next) {
    if (choice(*next)) looks.emplace_back(*next);
  }
  held_.splice(held_.end(), held_, held_.begin(), next);
  std::ranges::sort(looks, {}, &Look::last_use);
  ask_kernel(looks, lock);
}

std::vector<Residents::Look> Residents::find_unused(Amount wanted, const Choice& choice) {
  Lock lock(mutex_);
  const std::uint64_t began = clock_;
  bool has_seen_all_held = held_.size() <= kHeldAtOnce;
  look_at_held(kHeldAtOnce, choice, lock);
  for (std::size_t least_asked = 1;; least_asked *= 2) {
    std::vector<Look> unused;
    std::vector<Look> unknown;
    Amount lack = wanted;
    for (const Resident& resident : others_) {
      if (!lack.has_any() && (unknown.empty() || unknown.size() >= least_asked)) break;
      if (resident.last_use > began || resident.is_placed() || !choice(resident)) continue;
      (resident.seen == Resident::Seen::unused ? unused : unknown).emplace_back(resident);
      lack -= resident.size();
    }
    if (!unknown.empty()) {
      ask_kernel(unknown, lock);
    } else if (lack.has_any() && !std::exchange(has_seen_all_held, true)) {
      look_at_held(SIZE_MAX, choice, lock);
    } else {
      return unused;
    }
  }
}

Amount Residents::evict(Amount wanted, bool is_trial, const Choice& choice) {
  Amount freed;
  if (!wanted.has_any()) return freed;
  for (const Look& look : find_unused(wanted, choice)) {
    if (is_trial || remove_if(look.id, std::bind_front(&Look::still_holds, &look)))
      freed += look.size;
  }
  return freed;
}

Amount Residents::evict(const GpuMemory* gpu, Amount wanted, bool is_trial) {
  Amount freed;
  // Any segment frees a descriptor, and a small one is the quickest to build again.
  if (!is_trial && wanted.bytes <= 0) {
    freed = evict(wanted, false, [](const Resident& r) { return r.segment->size() <= kHugePage; });
  }
  return freed + evict(wanted - freed, is_trial,
                       [&](const Resident& r) { return r.segment->gpu() == gpu; });
}

std::uint64_t Residents::evict(const std::string& version) {
  std::uint64_t bytes = 0;
  for (const Look& look : find_unused(kAll, [&](const Resident& resident) {
         return version.empty() || resident.version() == version;
       })) {
    if (remove_if(look.id, std::bind_front(&Look::still_holds, &look))) bytes += look.bytes;
  }
  return bytes;
}

void Residents::retire(const std::string& version) {
  const Lock lock(mutex_);
  if (results_.contains(version)) retired_.insert(version);
}

void Residents::tidy() {
  Lock lock(mutex_);
  look_at_held(
      4 * kHeldAtOnce, [](const Resident& /*any*/) { return true; }, lock);
  if (retired_.empty()) return;
  lock.unlock();
  evict(kAll, false, [&](const Resident& r) { return retired_.contains(r.version()); });
}

std::vector<Residents::Sighting> Residents::sightings() const {
  std::vector<Sighting> all;
  all.reserve(totals(nullptr).segments);
  const Lock lock(mutex_);
  for (const List* list : {&held_, &others_}) {
    for (const Resident& r : *list) {
      all.push_back(
          {r.segment, !retired_.empty() && retired_.contains(r.version()), r.segment->gpu()});
    }
  }
  return all;
}

Residents::Totals Residents::totals(const GpuMemory* gpu) const {
  const Lock lock(mutex_);
  const auto found = totals_.find(gpu);
  return found == totals_.end() ? Totals() : found->second;
}

}  // namespace tensord
