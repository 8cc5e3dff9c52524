#include "store/cache/share.h"

namespace tensord {

std::vector<Place> share(const std::shared_ptr<const Snapshot>& snapshot, Cache& cache,
                         const std::vector<Plan>& plans, Use use, const Monitor& monitor) {
  const std::vector<Part> parts = whole_parts(plans);
  snapshot->check_unchanged(parts);
  std::vector<Place> places(plans.size());
  std::vector<const Plan*> built;
  built.reserve(plans.size());
  std::vector<Part> direct;
  for (std::size_t i = 0; i < plans.size(); ++i) {
    const Plan& plan = plans[i];
    if (plan.elements == 0) continue;
    const auto offset = plan.verbatim_offset();
    const DTypeInfo& type = info(plan.dtype);
    if (offset && snapshot->is_direct(plan.entry->file) &&
        (type.block_length > 1 || *offset % type.block_bytes == 0)) {
      places[i].file = snapshot->files()[plan.entry->file].get();
      places[i].placement.offset = *offset;
      direct.push_back(parts[i]);
    } else {
      built.push_back(&plan);
    }
  }
  if (!direct.empty()) snapshot->page_in(direct, run_position(use, plans[0]), monitor.poll);
  std::vector<Placement> placements = cache.acquire(snapshot, built, use, monitor);
  for (std::size_t i = 0; i < built.size(); ++i) {
    places[built[i] - plans.data()].placement = std::move(placements[i]);
  }
  return places;
}

std::uint64_t warm(const std::shared_ptr<const Snapshot>& snapshot, Cache& cache,
                   const std::vector<Plan>& plans, const Monitor& monitor) {
  share(snapshot, cache, plans, Use::batch, monitor);
  std::uint64_t bytes = 0;
  for (const Plan& plan : plans) bytes += plan.bytes();
  return bytes;
}

}  // namespace tensord
