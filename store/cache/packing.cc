#include "store/cache/packing.h"

#include <algorithm>
#include <boost/unordered/unordered_flat_set.hpp>

namespace tensord {

Packing pack(const std::shared_ptr<const Snapshot>& snapshot, std::vector<Plan> plans,
             std::uint64_t segment_bytes, Home home) {
  const auto place = [&](const Plan& plan) { return snapshot->index().place(plan.number); };
  if (!std::ranges::is_sorted(plans, {}, place)) std::ranges::stable_sort(plans, {}, place);
  Packing packing;
  auto& manifests = packing.manifests;
  std::unique_ptr<Manifest> large;
  std::unique_ptr<Manifest> small;
  const auto close_both = [&] {
    if (large) manifests.push_back(std::move(large));
    if (small) manifests.push_back(std::move(small));
  };
  boost::unordered_flat_set<ResultKey> seen(plans.size());
  for (Plan& plan : plans) {
    poll_sometimes();
    if (!seen.insert(ResultKey::of(plan)).second) continue;
    std::unique_ptr<Manifest>& open = plan.bytes() <= kSmallResultBytes ? small : large;
    if (open && open->end + plan.bytes() > segment_bytes) close_both();
    if (!open) open = std::make_unique<Manifest>(Manifest{snapshot, home});
    open->offsets.push_back(round_up(open->end, home.alignment()));
    open->end = open->offsets.back() + plan.bytes();
    open->plans.push_back(std::move(plan));
  }
  close_both();
  for (const auto& manifest : manifests) {
    packing.bytes = std::min<std::uint64_t>(packing.bytes + manifest->segment_size(), kBoundless);
  }
  return packing;
}

std::vector<Plan> with_neighbours(const Snapshot& snapshot, const Plan& plan, std::uint64_t room,
                                  const std::function<bool(const Plan&)>& is_cached) {
  const Index& index = snapshot.index();
  const Weight* own = index.weight_with_part(plan.number);
  const bool is_decoded = own != nullptr && plan.entry == &own->entry;
  const bool is_cast = is_decoded || plan.dtype != plan.entry->dtype;
  const std::optional<DType> dtype = is_cast ? std::optional(plan.dtype) : std::nullopt;
  std::vector<Plan> plans{plan};
  for (const int direction : {1, -1}) {
    for (std::uint32_t place = index.place(plan.number) + direction; place < index.size();
         place += direction) {
      const std::uint32_t number = index.in_file_order()[place];
      // Whoever wants a quantised weight wants the next one, and no cast of its parts.
      const Weight* weight = is_cast ? index.weight_with_part(number) : nullptr;
      if (weight != nullptr && (!is_decoded || !weight->refusal.empty())) break;
      if (weight != nullptr && weight->parts[0] != number) continue;
      Plan next = weight != nullptr ? make_plan(index, {weight->entry.name, dtype})
                                    : whole_plan(index, number, dtype);
      const std::uint64_t bytes = round_up(next.bytes(), kTensorAlignment);
      // What needs unpacking can fail, and must not take a sound tensor with it.
      const bool is_risky = next.entry->unpacker && next.entry->unpacker != plan.entry->unpacker;
      if (bytes > std::min(room, snapshot.largest_neighbour()) || is_risky ||
          next.entry->file != plan.entry->file || is_cached(next)) {
        break;
      }
      room -= bytes;
      if (bytes > 0) plans.push_back(std::move(next));
    }
  }
  return plans;
}

}  // namespace tensord
