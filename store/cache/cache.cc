#include "store/cache/cache.h"

#include <algorithm>
#include <boost/unordered/unordered_flat_map.hpp>

#include "store/base/fail.h"
#include "store/base/text.h"
#include "store/cache/packing.h"

namespace tensord {
namespace {

constexpr std::uint64_t kSegmentBytes = 64 << 20;

/// Below this, a request is not worth asking the machine about, nor making wait for a long batch.
constexpr std::uint64_t kSmallRequest = 4 << 20;

}  // namespace

/// The results of one version. It lasts as long as any of its segments.
struct Cache::Results {
  struct Slot {
    Residents::iterator resident;
    std::uint64_t offset;
    bool is_asked_for = false;
  };

  std::string version;
  boost::unordered_flat_map<ResultKey, Slot> slots{};
  /// The bytes of the whole tensors that were asked for one at a time.
  std::uint64_t single_bytes = 0;
  bool is_retired = false;
};

struct Cache::Resident {
  std::shared_ptr<Segment> segment;
  std::shared_ptr<Results> results;
  std::vector<ResultKey> keys;

  bool is_unused() const {
    return segment.use_count() == 1 && segment->state() == Segment::State::ready &&
           !is_held(segment->file());
  }
};

Cache::Cache(CacheOptions options)
    : options_(std::move(options)), segment_bytes_(std::min(kSegmentBytes, options_.budget / 16)) {}

Cache::~Cache() = default;

std::optional<Placement> Cache::find(Results& results, const Plan& plan, Use use) {
  auto found = results.slots.find(ResultKey::of(plan));
  std::uint64_t within = 0;
  if (found == results.slots.end() && plan.cut && plan.flat_start()) {
    within = byte_size(plan.dtype, *plan.flat_start());
    if (within % kTensorAlignment == 0) found = results.slots.find({plan.number, plan.dtype});
  }
  if (found == results.slots.end()) return std::nullopt;
  Results::Slot& slot = found->second;
  if (use == Use::run && !std::exchange(slot.is_asked_for, true)) {
    results.single_bytes += plan.bytes();
  }
  residents_.splice(residents_.end(), residents_, slot.resident);
  return Placement{slot.resident->segment, slot.offset + within};
}

/// Finds or reserves a place for each plan that has none. Returns the segments that it reserved.
std::vector<std::shared_ptr<Segment>> Cache::place(const std::shared_ptr<const Snapshot>& snapshot,
                                                   std::span<const Plan* const> plans, Use use,
                                                   std::vector<Placement>& placements) {
  Residents evicted;  // Their memory is freed after the lock is released.
  std::unique_lock lock(mutex_);
  std::shared_ptr<Results> results;
  if (const auto known = results_.find(snapshot->content_key()); known != results_.end()) {
    results = known->second.lock();
  }
  if (!results) results = std::make_shared<Results>(Results{snapshot->content_key()});

  std::vector<Plan> missing;
  for (std::size_t i = 0; i < plans.size(); ++i) {
    if (placements[i].segment) continue;
    if (auto found = find(*results, *plans[i], use)) {
      placements[i] = std::move(*found);
    } else {
      missing.push_back(*plans[i]);
    }
  }
  const std::size_t misses = missing.size();
  totals_.hits += plans.size() - misses;
  if (missing.empty()) return {};

  // A worker that asks for one tensor at a time would get a segment for each, and run out of
  // mappings. So its neighbours are packed with it. They may take as many bytes as have been asked
  // for singly so far, which keeps a few gets lazy, and bounds the number of segments whatever
  // order the gets come in.
  if (use == Use::run) {
    const std::uint64_t room = std::min(
        results->single_bytes, segment_bytes_ - std::min(segment_bytes_, plans[0]->bytes()));
    missing = with_neighbours(*snapshot, *plans[0], room, [&](const Plan& plan) {
      return results->slots.contains(ResultKey::of(plan));
    });
  }
  Packing packing = pack(snapshot, std::move(missing), segment_bytes_);
  std::int64_t spare = INT64_MAX;
  if (packing.bytes >= kSmallRequest) {
    spare = options_.spare_memory();
    for (const Resident& resident : residents_) {
      if (resident.segment->state() == Segment::State::pending) spare -= resident.segment->size();
    }
  }
  const auto fits = [&] {
    return make_room(packing.bytes, packing.manifests.size(), spare, evicted);
  };
  bool has_room = fits();
  if (!has_room && use == Use::run) {
    packing = pack(snapshot, {*plans[0]}, segment_bytes_);
    has_room = fits();
  }
  if (!has_room) refuse(packing.bytes, packing.manifests.size(), spare);

  results_[results->version] = results;
  results->is_retired = false;
  results->slots.reserve(results->slots.size() + misses);
  std::vector<std::shared_ptr<Segment>> reserved;
  for (std::unique_ptr<Manifest>& packed : packing.manifests) {
    Manifest& manifest = *packed;
    reserved.push_back(std::make_shared<Segment>(std::move(packed)));
    const auto resident = residents_.insert(residents_.end(), {reserved.back(), results, {}});
    by_id_.emplace(resident->segment->id(), resident);
    resident->keys.reserve(manifest.plans.size());
    for (std::size_t i = 0; i < manifest.plans.size(); ++i) {
      resident->keys.push_back(ResultKey::of(manifest.plans[i]));
      results->slots.emplace(resident->keys.back(), Results::Slot{resident, manifest.offsets[i]});
      totals_.decoded_bytes += manifest.plans[i].bytes();
    }
    totals_.bytes += resident->segment->size();
  }
  totals_.misses += misses;
  for (std::size_t i = 0; i < plans.size(); ++i) {
    if (!placements[i].segment) placements[i] = find(*results, *plans[i], use).value();
  }
  return reserved;
}

bool Cache::make_room(std::uint64_t bytes, std::size_t segments, std::int64_t spare,
                      Residents& evicted) {
  if (bytes > options_.budget) return false;
  std::vector<Residents::iterator> victims;
  std::uint64_t freed = 0;
  const auto fits = [&] {
    return totals_.bytes - freed + bytes <= options_.budget &&
           residents_.size() - victims.size() + segments <= options_.max_segments &&
           static_cast<std::int64_t>(bytes - freed) <= spare;
  };
  for (auto it = residents_.begin(); !fits(); ++it) {
    if (it == residents_.end()) return false;
    if (!it->is_unused()) continue;
    victims.push_back(it);
    freed += it->segment->size();
  }
  for (const Residents::iterator victim : victims) remove(victim, evicted);
  return true;
}

void Cache::refuse(std::uint64_t bytes, std::size_t segments, std::int64_t spare) const {
  const CacheUsage usage = measure();
  std::vector<std::pair<std::uint64_t, HolderId>> largest;
  for (const auto& [holder, held] : usage.bytes_by_holder) largest.emplace_back(held, holder);
  std::ranges::sort(largest, std::greater());
  constexpr std::size_t kNamed = 5;
  std::string who;
  for (std::size_t i = 0; i < std::min(largest.size(), kNamed); ++i) {
    who += fmt::format("{}{}: {}", i == 0 ? " (" : ", ",
                       options_.describe_holder(largest[i].second), human_bytes(largest[i].first));
  }
  if (largest.size() > kNamed) who += fmt::format(", and {} more", largest.size() - kNamed);
  if (!who.empty()) who += ')';

  std::uint64_t busy_bytes = 0;
  std::size_t busy_segments = 0;
  for (const Resident& resident : residents_) {
    if (resident.is_unused()) continue;
    busy_bytes += resident.segment->size();
    ++busy_segments;
  }
  if (busy_segments + segments > options_.max_segments && bytes <= options_.budget) {
    fail(ErrorCode::limit,
         "{} segments are held{}, and the limit on descriptors allows {}. Ask for slices in "
         "batches, or raise the daemon's ulimit -n.",
         busy_segments, who, options_.max_segments);
  }
  const std::string shortage =
      busy_bytes + bytes <= options_.budget && static_cast<std::int64_t>(bytes) > spare
          ? fmt::format("the machine can spare {}",
                        human_bytes(std::max<std::int64_t>(spare + usage.bytes - busy_bytes, 0)))
          : fmt::format("the budget is {}", human_bytes(options_.budget));
  fail(ErrorCode::out_of_memory,
       "the request needs {} more of shared memory, but {}, and {} is held{}. Release tensors, "
       "raise --cache-size, or serve the stored dtype without a copy with --direct.",
       human_bytes(bytes), shortage, human_bytes(busy_bytes), who);
}

void Cache::remove(Residents::iterator resident, Residents& evicted) {
  Results& results = *resident->results;
  for (const ResultKey& key : resident->keys) results.slots.erase(key);
  if (results.slots.empty()) results_.erase(results.version);
  by_id_.erase(resident->segment->id());
  totals_.bytes -= resident->segment->size();
  totals_.evictions += resident->segment->state() == Segment::State::ready ? 1 : 0;
  evicted.splice(evicted.end(), residents_, resident);
}

template <typename Choose>
std::uint64_t Cache::evict_if(const Choose& choose) {
  Residents evicted;
  const std::lock_guard lock(mutex_);
  const std::uint64_t before = totals_.bytes;
  for (auto it = residents_.begin(); it != residents_.end();) {
    const auto resident = it++;
    if (choose(*resident)) remove(resident, evicted);
  }
  return before - totals_.bytes;
}

std::vector<Placement> Cache::acquire(const std::shared_ptr<const Snapshot>& snapshot,
                                      std::span<const Plan* const> plans, Use use,
                                      const Monitor& monitor) {
  const auto clear_abandoned = [this] {
    evict_if([](const Resident& r) { return r.segment->state() == Segment::State::abandoned; });
  };
  std::vector<Placement> placements(plans.size());
  for (bool is_complete = plans.empty(); !is_complete;) {
    std::vector<std::shared_ptr<Segment>> work = place(snapshot, plans, use, placements);
    // A small get does not queue behind a long batch that has yet to reach its segment.
    if (work.empty() && use != Use::batch && plans[0]->bytes() < kSmallRequest &&
        placements[0].segment->state() == Segment::State::pending) {
      work.push_back(placements[0].segment);
    }
    try {
      if (!work.empty()) build(*snapshot, work, run_position(use, *plans[0]), monitor);
    } catch (...) {
      clear_abandoned();
      throw;
    }
    // If the request that was to fill a segment failed or left, this one takes over.
    is_complete = true;
    for (Placement& placement : placements) {
      Segment& segment = *placement.segment;
      if (segment.state() == Segment::State::ready || segment.wait(monitor.poll)) continue;
      placement = {};
      is_complete = false;
    }
    if (!is_complete) clear_abandoned();
  }
  return placements;
}

std::optional<Placement> Cache::peek(const Snapshot& snapshot, const Plan& plan) {
  const std::lock_guard lock(mutex_);
  const auto results = results_.find(snapshot.content_key());
  if (results == results_.end()) return std::nullopt;
  auto found = find(*results->second.lock(), plan, Use::lookup);
  if (!found || found->segment->state() != Segment::State::ready) return std::nullopt;
  ++totals_.hits;
  return found;
}

std::vector<std::uint64_t> Cache::segment_ids() const {
  std::vector<std::uint64_t> ids;
  const std::lock_guard lock(mutex_);
  for (const Resident& resident : residents_) {
    if (resident.segment->state() == Segment::State::ready) ids.push_back(resident.segment->id());
  }
  return ids;
}

std::shared_ptr<Segment> Cache::use_segment(std::uint64_t id) {
  const std::lock_guard lock(mutex_);
  const auto found = by_id_.find(id);
  if (found == by_id_.end()) return nullptr;
  residents_.splice(residents_.end(), residents_, found->second);
  return found->second->segment;
}

std::uint64_t Cache::evict(const std::string& version) {
  return evict_if([&](const Resident& resident) {
    return (version.empty() || resident.results->version == version) && resident.is_unused();
  });
}

void Cache::retire(const std::string& version) {
  const std::lock_guard lock(mutex_);
  const auto results = results_.find(version);
  if (results != results_.end()) results->second.lock()->is_retired = true;
}

void Cache::trim(std::uint64_t keep) {
  std::int64_t excess = 0;
  if (const std::lock_guard lock(mutex_); keep < totals_.bytes) {
    for (const Resident& r : residents_) excess += r.is_unused() ? r.segment->size() : 0;
    excess -= static_cast<std::int64_t>(keep);
  } else if (residents_.empty()) {
    return;
  }
  excess = std::max(excess, -options_.spare_memory());
  evict_if([&](const Resident& resident) {
    if ((excess <= 0 && !resident.results->is_retired) || !resident.is_unused()) return false;
    excess -= static_cast<std::int64_t>(resident.segment->size());
    return true;
  });
}

CacheUsage Cache::measure() const {
  CacheUsage usage = totals_;
  usage.budget = options_.budget;
  usage.segments = residents_.size();
  for (const Resident& resident : residents_) {
    const Segment& segment = *resident.segment;
    usage.bytes_by_version[resident.results->version] += segment.size();
    if (segment.state() != Segment::State::ready) continue;
    usage.huge_bytes += segment.huge_bytes();
    const std::vector<HolderId> holding = holders(segment.file());
    for (const HolderId holder : holding) usage.bytes_by_holder[holder] += segment.size();
    if (holding.empty()) continue;
    usage.held_bytes += segment.size();
    usage.saved_bytes += segment.size() * (holding.size() - 1);
  }
  return usage;
}

CacheUsage Cache::usage() const {
  const std::lock_guard lock(mutex_);
  return measure();
}

}  // namespace tensord
