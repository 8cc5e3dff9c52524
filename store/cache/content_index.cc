#include "store/cache/content_index.h"

#include <algorithm>
#include <cstring>

#include "store/base/digest.h"

namespace tensord {
namespace {

/// How many blocks with one fingerprint are looked at. Past that, equal ones may be stored twice.
constexpr int kMaxLookalikes = 64;

ContentIndex::Claim claim_of(Bytes block) { return {block.size(), fingerprint(block)}; }

bool are_equal(Bytes one, Bytes other) {
  return std::memcmp(one.data(), other.data(), one.size()) == 0;
}

bool may_read(uid_t user, const Segment& segment) { return segment.owner().value_or(user) == user; }

/// The newest of the values under `claim` for which `is_wanted` holds, or null.
template <typename Value, typename Test>
const Value* newest(const std::multimap<ContentIndex::Claim, Value>& map,
                    const ContentIndex::Claim& claim, const Test& is_wanted) {
  auto [first, last] = map.equal_range(claim);
  for (int looks = 0; last != first && looks < kMaxLookalikes; ++looks) {
    if (is_wanted((--last)->second)) return &last->second;
  }
  return nullptr;
}

}  // namespace

void ContentIndex::catch_up(const Poll& poll) {
  const std::vector<std::uint64_t> ids = cache_.segment_ids();
  const std::set<std::uint64_t> alive(ids.begin(), ids.end());
  if (std::erase_if(segments_, [&](std::uint64_t id) { return !alive.contains(id); }) > 0) {
    std::erase_if(known_, [&](const auto& item) { return !alive.contains(item.second.segment); });
  }
  for (const std::uint64_t id : ids) {
    const auto segment = segments_.contains(id) ? nullptr : cache_.use_segment(id);
    if (!segment) continue;
    poll();
    const Mapping mapping(segment->file().get(), 0, segment->size(), Mapping::Access::read);
    for (const Extent& extent : segment->extents()) {
      known_.emplace(claim_of(mapping.bytes().subspan(extent.begin, extent.size())),
                     Known{id, extent.begin});
    }
    segments_.insert(id);
  }
}

Placement ContentIndex::find(const Claim& claim,
                             const std::function<bool(const Placement&)>& is_wanted) {
  Placement found;
  const auto fits = [&](const Known& known) {
    found = {cache_.use_segment(known.segment), known.offset};
    return found.segment && is_wanted(found);
  };
  return newest(known_, claim, fits) != nullptr ? found : Placement{};
}

std::vector<Placement> ContentIndex::suggest(std::span<const Claim> claims, uid_t user,
                                             const Poll& poll) {
  const auto turn = turns_.take(0, poll);
  catch_up(poll);
  const auto is_readable = [&](const Placement& found) { return may_read(user, *found.segment); };
  std::vector<Placement> placements(claims.size());
  std::ranges::transform(claims, placements.begin(),
                         [&](const Claim& claim) { return find(claim, is_readable); });
  return placements;
}

std::vector<Placement> ContentIndex::find_equal(const Upload& upload, const Poll& poll) {
  const uid_t user = *upload.owner();
  const auto find_block = [&](Bytes block, bool may_be_foreign) {
    return find(claim_of(block), [&](const Placement& found) {
      if (!may_be_foreign && !may_read(user, *found.segment)) return false;
      poll();
      const Mapping theirs(found.segment->file().get(), found.offset, block.size(),
                           Mapping::Access::read);
      return are_equal(block, theirs.bytes());
    });
  };
  std::vector<Placement> placements(upload.index().size());
  std::map<const Segment*, std::set<std::uint64_t>> shown;
  for (std::uint32_t i = 0; i < placements.size(); ++i) {
    placements[i] = find_block(upload.block(i), /*may_be_foreign=*/true);
    shown[placements[i].segment.get()].insert(placements[i].offset);
  }
  for (std::uint32_t i = 0; i < placements.size(); ++i) {
    const Segment* segment = placements[i].segment.get();
    if (segment != nullptr && !may_read(user, *segment) &&
        shown[segment].size() < segment->extents().size()) {
      placements[i] = find_block(upload.block(i), /*may_be_foreign=*/false);
    }
  }
  return placements;
}

std::vector<Placement> ContentIndex::store(const std::shared_ptr<const Upload>& upload,
                                           const Poll& poll) {
  const auto turn = turns_.take(0, poll);
  catch_up(poll);
  std::vector<Placement> placements = find_equal(*upload, poll);

  std::vector<std::uint32_t> missing;
  std::vector<Plan> plans;  // For each of those, of the first block that equals it.
  std::multimap<Claim, std::uint32_t> added;
  for (std::uint32_t i = 0; i < placements.size(); ++i) {
    if (placements[i].segment) continue;
    poll();
    const Bytes block = upload->block(i);
    const Claim claim = claim_of(block);
    const std::uint32_t* twin = newest(
        added, claim, [&](std::uint32_t other) { return are_equal(block, upload->block(other)); });
    if (twin == nullptr) twin = &added.emplace(claim, i)->second;
    missing.push_back(i);
    plans.push_back(whole_plan(upload->index(), *twin, std::nullopt));
  }
  std::vector<const Plan*> wanted(plans.size());
  std::ranges::transform(plans, wanted.begin(), [](const Plan& plan) { return &plan; });
  std::vector<Placement> built = cache_.acquire(upload, wanted, Use::batch, {poll});
  for (std::size_t i = 0; i < missing.size(); ++i) placements[missing[i]] = std::move(built[i]);
  return placements;
}

}  // namespace tensord
