#include "store/cache/share.h"

namespace tensord {

std::vector<Shared> share(const std::shared_ptr<const Snapshot>& snapshot, Cache& cache,
                          const std::vector<Plan>& plans, const Watch& watch) {
  const std::vector<Part> parts = whole_parts(plans);
  snapshot->check(parts, Ask::cache);
  std::vector<Shared> shared(plans.size());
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
      shared[i].file = snapshot->files()[plan.entry->file].get();
      shared[i].placement.offset = *offset;
      direct.push_back(parts[i]);
    } else {
      built.push_back(&plan);
    }
  }
  if (plans.size() == 1 && !plans[0].cut) snapshot->read_around(direct, watch.poll);
  snapshot->read_in(direct, watch.poll);
  snapshot->check(direct, Ask::cache);
  std::vector<Placement> placements = cache.acquire(snapshot, built, watch);
  for (std::size_t i = 0; i < built.size(); ++i) {
    shared[built[i] - plans.data()].placement = std::move(placements[i]);
  }
  return shared;
}

std::uint64_t warm(const std::shared_ptr<const Snapshot>& snapshot, Cache& cache,
                   const std::vector<Plan>& plans, const Watch& watch) {
  share(snapshot, cache, plans, watch);
  std::uint64_t bytes = 0;
  for (const Plan& plan : plans) bytes += plan.bytes();
  return bytes;
}

}  // namespace tensord
