#include "store/cache/cache.h"

#include <algorithm>

#include "store/base/fail.h"
#include "store/base/text.h"

namespace tensord {
namespace {

constexpr std::uint64_t kSegmentBytes = 64 << 20;
/// Each costs a worker several calls into the driver, and wastes half a granule.
constexpr std::uint64_t kGpuSegmentBytes = 512 << 20;

/// Below this, a request is not worth making wait for a long batch.
constexpr std::uint64_t kSmallRequest = 4 << 20;

/// What the cache and the content index keep for a segment, with the kernel's inode and the label.
/// A GPU's ledger counts only its memory, so the two descriptors of a segment there go here.
Amount tables_of(const Description& description, bool has_label) {
  std::uint64_t bytes = 2048 + (has_label ? page_size() : 0);
  for (const ResultKey& key : description.keys) bytes += 192 + 3 * key.selection.size();
  return bytes_amount(bytes) + descriptors_amount(description.home.gpu != nullptr ? 2 : 0);
}

/// What segments take in the ledger of their home.
Amount size_of(std::uint64_t bytes, std::size_t segments, Home home) {
  return bytes_amount(bytes) + descriptors_amount(home.gpu != nullptr ? 0 : segments);
}

}  // namespace

Cache::Cache(Ledger& ledger, DescribeHolder describe_holder, Depot* depot, Gpus gpus)
    : ledger_(ledger),
      describe_holder_(std::move(describe_holder)),
      depot_(depot),
      gpus_(std::move(gpus)) {
  reclaimers_.push_back(add_reclaimer(nullptr));
  for (const auto& gpu : gpus_) reclaimers_.push_back(add_reclaimer(gpu.get()));
}

std::shared_ptr<void> Cache::add_reclaimer(GpuMemory* gpu) {
  const auto reclaim = [this, gpu](Amount wanted, bool is_trial) {
    const Amount dismissed = dismiss_deserted_builders(gpu);
    return dismissed + residents_.evict(gpu, wanted - dismissed, is_trial);
  };
  return ledger_of(gpu).add(
      {Expense::segments, reclaim, [this, gpu] { return describe_holders(gpu); }});
}

GpuMemory& Cache::gpu(const std::string& uuid) const {
  for (const auto& each : gpus_) {
    if (each->gpu().uuid() == uuid) return *each;
  }
  throw GpuError(ErrorCode::unsupported,
                 fmt::format("the daemon's --gpu does not name {}", quote(uuid)));
}

void Cache::refuse(GpuMemory& gpu, std::uint64_t bytes) const {
  const std::string holders = describe_holders(&gpu);
  throw GpuError(
      ErrorCode::out_of_memory,
      fmt::format("the request needs {} more on {}, where the budget is {} and {} is free{}{}",
                  human_bytes(bytes), gpu.gpu().uuid(), human_bytes(gpu.ledger().budget()),
                  human_bytes(gpu.gpu().memory().available),
                  holders.empty() ? "" : ". It is held by ", holders));
}

bool Cache::make_way(GpuMemory& gpu, std::uint64_t bytes) {
  if (residents_.totals(&gpu).segments == 0) return false;
  // The worker needs room to run the model too, as much as the ledger leaves to other programs.
  const MemoryState before = gpu.gpu().memory();
  residents_.evict(
      &gpu, bytes_amount(bytes + margin_of(before.total)) - bytes_amount(before.available), false);
  return gpu.gpu().memory().available >= bytes;
}

void Cache::adopt(Backing backing, const Label& label, Home home) {
  Description description = from_label(label);
  const bool is_ours = description.decoder_revision == kDecoderRevision;
  auto provenance = std::make_shared<Provenance>(*description.provenance);
  if (!is_ours) provenance->content_key.insert(0, "of another revision, ");
  description.provenance = provenance;
  description.home = home;
  if (home.gpu != nullptr) home.gpu->start();
  const Amount table_size = tables_of(description, /*has_label=*/true);
  Reservation reservation(Expense::segments, {}, ledger_of(home.gpu));
  Reservation tables(Expense::indexes, {}, ledger_);
  if (!reservation.try_grow(size_of(0, 1, home)) || !tables.try_grow({0, table_size.descriptors}) ||
      residents_.use(description.id)) {
    fail(ErrorCode::limit, "there is no descriptor for a segment, or it came twice");
  }
  reservation.add_existing(description.size);
  tables.add_existing(table_size.bytes);
  backing.huge_bytes = description.huge_bytes;
  const auto segment =
      std::make_shared<Segment>(std::move(description), nullptr, std::move(reservation));
  segment->publish(std::move(backing));
  residents_.add(segment, std::move(tables));
  if (!is_ours) residents_.retire(provenance->content_key);
  ++adoptions_;
}

/// Finds or reserves a place for each plan that has none. Returns the segments that it reserved.
std::vector<std::weak_ptr<Segment>> Cache::place(const std::shared_ptr<const Snapshot>& snapshot,
                                                 std::span<const Plan* const> plans, Use use,
                                                 Home home, std::vector<Placement>& placements) {
  const std::string& version = snapshot->content_key();
  const auto count_missing = [&] {
    residents_.find(version, home, plans, use, placements);
    return std::ranges::count(placements, nullptr, &Placement::segment);
  };
  if (count_missing() == 0) {
    hits_ += plans.size();
    return {};
  }
  const auto turn = turns_.take(version, thread_poll());
  const std::size_t misses = count_missing();
  hits_ += plans.size() - misses;
  if (misses == 0) return {};
  std::vector<Plan> missing;
  missing.reserve(misses);
  for (std::size_t i = 0; i < plans.size(); ++i) {
    if (!placements[i].segment) missing.push_back(*plans[i]);
  }

  if (home.gpu != nullptr) home.gpu->start();
  Ledger& ledger = ledger_of(home.gpu);
  const std::uint64_t segment_bytes = std::min(
      home.gpu != nullptr ? kGpuSegmentBytes : kSegmentBytes, ledger.largest_budget() / 16);
  Packing packing;
  const auto needed = [&] { return size_of(packing.bytes, packing.manifests.size(), home); };
  Reservation reservation(Expense::segments, {}, ledger);
  // A worker that asks for one tensor at a time would get a segment for each, and run out of
  // mappings. So its neighbours are packed with it. They may take as many bytes as have been asked
  // for singly so far, which keeps a few gets lazy, and bounds the number of segments whatever
  // order the gets come in.
  if (use == Use::run) {
    const std::uint64_t room = std::min(residents_.single_bytes(version, home),
                                        segment_bytes - std::min(segment_bytes, plans[0]->bytes()));
    const auto is_cached = [&](const Plan& plan) {
      return residents_.contains(version, home, plan);
    };
    packing =
        pack(snapshot, with_neighbours(*snapshot, *plans[0], room, is_cached), segment_bytes, home);
    if (!reservation.grow_unless_refused(needed())) packing = {};
  }
  if (packing.manifests.empty()) {
    packing = pack(snapshot, std::move(missing), segment_bytes, home);
    if (home.gpu == nullptr) {
      reservation.grow(needed());
    } else if (!reservation.grow_unless_refused(needed())) {
      refuse(*home.gpu, packing.bytes);
    }
  }
  const auto provenance = std::make_shared<const Provenance>(Provenance::of(*snapshot));
  std::vector<std::pair<std::shared_ptr<Segment>, Amount>> made;
  Amount table_sizes;
  for (std::unique_ptr<Manifest>& manifest : packing.manifests) {
    Description description = manifest->describe(provenance);
    const Amount table_size = tables_of(description, depot_ != nullptr);
    const Amount size = size_of(description.size, 1, home);
    table_sizes += table_size;
    made.emplace_back(std::make_shared<Segment>(std::move(description), std::move(manifest),
                                                reservation.split(size, Expense::segments)),
                      table_size);
  }
  Reservation tables(Expense::indexes, table_sizes, ledger_);

  // Others wait for a segment once it is entered, so nothing may end this request before it builds.
  const Poll never = [] {};
  const PollScope scope(never);
  std::vector<std::shared_ptr<Segment>> entered;
  for (const auto& [segment, table_size] : made) {
    for (const Extent& extent : segment->extents()) decoded_bytes_ += extent.size();
    entered.push_back(residents_.add(segment, tables.split(table_size, Expense::indexes)));
  }
  misses_ += misses;
  residents_.find(version, home, plans, use, placements);
  return {entered.begin(), entered.end()};
}

void Cache::build_for(const Builder& builder, const Snapshot& snapshot,
                      std::optional<std::uint32_t> run_at) {
  std::unique_lock lock(builders_mutex_);
  builders_.push_back(&builder);
  lock.unlock();
  const AtExit leave([&] {
    lock.lock();
    builders_.remove(&builder);
    lock.unlock();
    for (const auto& weak : builder.work) {
      if (const auto segment = weak.lock()) residents_.remove_abandoned(segment->id());
    }
  });
  build(snapshot, builder.work, run_at, builder.monitor, depot_);
}

/// Takes from such requests all that they have in the cache. Returns what they had yet to fill
/// on `gpu` or, if that is null, in main memory.
Amount Cache::dismiss_deserted_builders(const GpuMemory* gpu) {
  Amount freed;
  const std::lock_guard lock(builders_mutex_);
  builders_.remove_if([&](const Builder* builder) {
    if (!builder->monitor.has_gone || !builder->monitor.has_gone()) return false;
    for (const auto& weak : builder->work) {
      const auto segment = weak.lock();
      if (!segment || segment->state() != Segment::State::pending) continue;
      segment->abandon();
      if (segment->state() == Segment::State::abandoned && segment->gpu() == gpu) {
        freed += segment->reservation().amount();
      }
      residents_.remove_abandoned(segment->id());
    }
    std::ranges::fill(builder->placements, Placement{});
    return true;
  });
  return freed;
}

std::vector<Placement> Cache::acquire(const std::shared_ptr<const Snapshot>& snapshot,
                                      std::span<const Plan* const> plans, Use use,
                                      const Monitor& monitor, Home home) {
  const PollScope scope(monitor.poll);
  std::vector<Placement> placements(plans.size());
  for (bool is_complete = plans.empty(); !is_complete;) {
    std::vector<std::weak_ptr<Segment>> work = place(snapshot, plans, use, home, placements);
    // A small get does not queue behind a long batch that has yet to reach its segment.
    if (work.empty() && use != Use::batch && plans[0]->bytes() < kSmallRequest &&
        placements[0].segment->state() == Segment::State::pending) {
      work.push_back(placements[0].segment);
    }
    if (!work.empty()) {
      build_for({placements, work, monitor}, *snapshot, run_position(use, *plans[0]));
    }
    // If the request that was to fill a segment failed or left, this one takes over.
    is_complete = true;
    for (Placement& placement : placements) {
      Segment* segment = placement.segment.get();
      if (segment != nullptr) {
        if (segment->state() == Segment::State::ready || segment->wait(monitor.poll)) continue;
        residents_.remove_abandoned(segment->id());
      }
      placement = {};
      is_complete = false;
    }
    if (!is_complete) monitor.poll();
  }
  return placements;
}

std::optional<std::vector<Placement>> Cache::find(const Snapshot& snapshot,
                                                  std::span<const Plan* const> plans, Home home,
                                                  const Poll& poll) {
  std::vector<Placement> found(plans.size());
  residents_.find(snapshot.content_key(), home, plans, Use::lookup, found);
  if (std::ranges::count(found, nullptr, &Placement::segment) > 0 ||
      !std::ranges::all_of(found,
                           [&](const Placement& each) { return each.segment->wait(poll); })) {
    return std::nullopt;
  }
  hits_ += plans.size();
  return found;
}

std::optional<Placement> Cache::peek(const Snapshot& snapshot, const Plan& plan) {
  const std::array plans{&plan};
  Placement found;
  residents_.find(snapshot.content_key(), {}, plans, Use::lookup, {&found, 1});
  if (!found.segment || found.segment->state() != Segment::State::ready) return std::nullopt;
  ++hits_;
  return found;
}

std::vector<std::uint64_t> Cache::segment_ids() const {
  std::vector<std::uint64_t> ids;
  for (const Residents::Sighting& seen : residents_.sightings()) {
    const auto segment = seen.segment.lock();
    if (segment && segment->state() == Segment::State::ready && !seen.is_retired &&
        seen.gpu == nullptr) {
      ids.push_back(segment->id());
    }
  }
  return ids;
}

std::uint64_t Cache::evict(const std::string& version) {
  return dismiss_deserted_builders(nullptr).bytes + residents_.evict(version);
}

void Cache::trim(std::uint64_t keep) {
  dismiss_deserted_builders(nullptr);
  residents_.tidy();
  for (const auto& gpu : gpus_) {
    try {
      gpu->ledger().relieve();
    } catch (const GpuError&) {
      // Workers hear of a GPU that has failed. The rest of the cache must still be tended.
    }
  }
  if (keep >= residents_.totals(nullptr).bytes) return;
  const Amount excess{residents_.evict(nullptr, {kBoundless}, true).bytes -
                      bytes_amount(keep).bytes};
  if (excess.has_any()) residents_.evict(nullptr, excess, false);
}

CacheCounts Cache::counts(const GpuMemory* gpu) const {
  return {residents_.totals(gpu), hits_, misses_, decoded_bytes_, adoptions_, pinned_bytes_};
}

Census Cache::census(std::chrono::milliseconds patience) const {
  return take_census(residents_.sightings(), patience);
}

Census Cache::census(std::chrono::milliseconds patience, const GpuMemory* gpu) const {
  std::vector<Residents::Sighting> segments = residents_.sightings();
  std::erase_if(segments, [&](const Residents::Sighting& seen) { return seen.gpu != gpu; });
  return take_census(std::move(segments), patience);
}

std::string Cache::describe_holders(const GpuMemory* gpu) const {
  const Census found = census(std::chrono::milliseconds(20), gpu);
  std::string text = largest_holders(found.bytes_by_holder(), describe_holder_, human_bytes);
  if (found.is_estimate) text.insert(0, "by a sample, ");
  if (pinned_bytes_ == 0 || gpu != nullptr) return text;
  return fmt::format("pins: {}{}{}", human_bytes(pinned_bytes_), text.empty() ? "" : ", ", text);
}

}  // namespace tensord
