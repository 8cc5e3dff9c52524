#include "store/cache/cache.h"

#include <algorithm>

#include "store/base/fail.h"
#include "store/base/text.h"

namespace tensord {
namespace {

constexpr std::uint64_t kSegmentBytes = 64 << 20;

/// Below this, a request is not worth making wait for a long batch.
constexpr std::uint64_t kSmallRequest = 4 << 20;

/// What the cache and the content index keep for a segment, with the kernel's inode and the label.
Amount tables_of(const Description& description, bool has_label) {
  std::uint64_t bytes = 2048 + (has_label ? page_size() : 0);
  for (const ResultKey& key : description.keys) bytes += 192 + 3 * key.selection.size();
  return bytes_amount(bytes);
}

Amount size_of(const Packing& packing) {
  return bytes_amount(packing.bytes) + descriptors_amount(packing.manifests.size());
}

}  // namespace

Cache::Cache(Ledger& ledger, DescribeHolder describe_holder, Depot* depot)
    : ledger_(ledger),
      describe_holder_(std::move(describe_holder)),
      depot_(depot),
      reclaimer_(ledger.add({Expense::segments,
                             [this](Amount wanted, bool is_trial) {
                               const Amount dismissed = dismiss_deserted_builders();
                               return dismissed + residents_.evict(wanted - dismissed, is_trial);
                             },
                             [this] { return describe_holders(); }})) {}

void Cache::adopt(Deposited file, const Label& label) {
  Description description = from_label(label);
  const bool is_ours = description.decoder_revision == kDecoderRevision;
  auto provenance = std::make_shared<Provenance>(*description.provenance);
  if (!is_ours) provenance->content_key.insert(0, "of another revision, ");
  description.provenance = provenance;
  Reservation reservation(Expense::segments, {}, ledger_);
  if (!reservation.try_grow(descriptors_amount(1)) || residents_.use(description.id)) {
    fail(ErrorCode::limit, "there is no descriptor for a segment, or it came twice");
  }
  reservation.add_existing(description.size);
  Reservation tables(Expense::indexes, {}, ledger_);
  tables.add_existing(tables_of(description, /*has_label=*/true).bytes);
  const std::uint64_t huge_bytes = description.huge_bytes;
  const auto segment =
      std::make_shared<Segment>(std::move(description), nullptr, std::move(reservation));
  segment->publish(std::move(file), huge_bytes);
  residents_.add(segment, std::move(tables));
  if (!is_ours) residents_.retire(provenance->content_key);
  ++adoptions_;
}

/// Finds or reserves a place for each plan that has none. Returns the segments that it reserved.
std::vector<std::weak_ptr<Segment>> Cache::place(const std::shared_ptr<const Snapshot>& snapshot,
                                                 std::span<const Plan* const> plans, Use use,
                                                 std::vector<Placement>& placements) {
  const std::string& version = snapshot->content_key();
  const auto count_missing = [&] {
    residents_.find(version, plans, use, placements);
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

  const std::uint64_t segment_bytes = std::min(kSegmentBytes, ledger_.largest_budget() / 16);
  Packing packing;
  Reservation reservation(Expense::segments, {}, ledger_);
  // A worker that asks for one tensor at a time would get a segment for each, and run out of
  // mappings. So its neighbours are packed with it. They may take as many bytes as have been asked
  // for singly so far, which keeps a few gets lazy, and bounds the number of segments whatever
  // order the gets come in.
  if (use == Use::run) {
    const std::uint64_t room = std::min(residents_.single_bytes(version),
                                        segment_bytes - std::min(segment_bytes, plans[0]->bytes()));
    const auto is_cached = [&](const Plan& plan) { return residents_.contains(version, plan); };
    packing = pack(snapshot, with_neighbours(*snapshot, *plans[0], room, is_cached), segment_bytes);
    if (!reservation.grow_unless_refused(size_of(packing))) packing = {};
  }
  if (packing.manifests.empty()) {
    packing = pack(snapshot, std::move(missing), segment_bytes);
    reservation.grow(size_of(packing));
  }
  const auto provenance = std::make_shared<const Provenance>(Provenance::of(*snapshot));
  std::vector<std::pair<std::shared_ptr<Segment>, Amount>> made;
  Amount table_sizes;
  for (std::unique_ptr<Manifest>& manifest : packing.manifests) {
    Description description = manifest->describe(provenance);
    const Amount table_size = tables_of(description, depot_ != nullptr);
    const Amount size = bytes_amount(description.size) + descriptors_amount(1);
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
  residents_.find(version, plans, use, placements);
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

/// Takes from such requests all that they have in the cache. Returns what they had yet to fill.
Amount Cache::dismiss_deserted_builders() {
  Amount freed;
  const std::lock_guard lock(builders_mutex_);
  builders_.remove_if([&](const Builder* builder) {
    if (!builder->monitor.has_gone || !builder->monitor.has_gone()) return false;
    for (const auto& weak : builder->work) {
      const auto segment = weak.lock();
      if (!segment || segment->state() != Segment::State::pending) continue;
      segment->abandon();
      if (segment->state() == Segment::State::abandoned) freed += segment->reservation().amount();
      residents_.remove_abandoned(segment->id());
    }
    std::ranges::fill(builder->placements, Placement{});
    return true;
  });
  return freed;
}

std::vector<Placement> Cache::acquire(const std::shared_ptr<const Snapshot>& snapshot,
                                      std::span<const Plan* const> plans, Use use,
                                      const Monitor& monitor) {
  const PollScope scope(monitor.poll);
  std::vector<Placement> placements(plans.size());
  for (bool is_complete = plans.empty(); !is_complete;) {
    std::vector<std::weak_ptr<Segment>> work = place(snapshot, plans, use, placements);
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

std::optional<Placement> Cache::peek(const Snapshot& snapshot, const Plan& plan) {
  const std::array plans{&plan};
  Placement found;
  residents_.find(snapshot.content_key(), plans, Use::lookup, {&found, 1});
  if (!found.segment || found.segment->state() != Segment::State::ready) return std::nullopt;
  ++hits_;
  return found;
}

std::vector<std::uint64_t> Cache::segment_ids() const {
  std::vector<std::uint64_t> ids;
  for (const Residents::Sighting& seen : residents_.sightings()) {
    const auto segment = seen.segment.lock();
    if (segment && segment->state() == Segment::State::ready && !seen.is_retired)
      ids.push_back(segment->id());
  }
  return ids;
}

std::uint64_t Cache::evict(const std::string& version) {
  return dismiss_deserted_builders().bytes + residents_.evict(version);
}

void Cache::trim(std::uint64_t keep) {
  dismiss_deserted_builders();
  residents_.tidy();
  if (keep >= residents_.totals().bytes) return;
  const Amount excess{residents_.evict({kBoundless}, true).bytes - bytes_amount(keep).bytes};
  if (excess.has_any()) residents_.evict(excess, false);
}

CacheCounts Cache::counts() const {
  return {residents_.totals(), hits_, misses_, decoded_bytes_, adoptions_, pinned_bytes_};
}

Census Cache::census(std::chrono::milliseconds patience) const {
  return take_census(residents_.sightings(), patience);
}

std::string Cache::describe_holders() const {
  const Census found = census(std::chrono::milliseconds(20));
  std::string text = largest_holders(found.bytes_by_holder(), describe_holder_, human_bytes);
  if (found.is_estimate) text.insert(0, "by a sample, ");
  if (pinned_bytes_ == 0) return text;
  return fmt::format("pins: {}{}{}", human_bytes(pinned_bytes_), text.empty() ? "" : ", ", text);
}

}  // namespace tensord
