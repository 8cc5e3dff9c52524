#include "store/cache/share.h"

namespace tensord {
namespace {

/// Where a worker finds the result in its file, if it may and can map it there.
std::optional<std::uint64_t> direct_offset(const Snapshot& snapshot, const Plan& plan) {
  if (!snapshot.is_direct(plan.entry->file)) return std::nullopt;
  const auto offset = plan.verbatim_offset();
  const DTypeInfo& type = info(plan.dtype);
  return offset && (type.block_length > 1 || *offset % type.block_bytes == 0) ? offset
                                                                              : std::nullopt;
}

}  // namespace

std::uint64_t cached_size(const Snapshot& snapshot, const std::vector<Plan>& plans) {
  std::uint64_t bytes = 0;
  for (const Plan& plan : plans) {
    const bool is_alias = plan.formula() == nullptr && plan.entry != &snapshot.index()[plan.number];
    if (!is_alias && !direct_offset(snapshot, plan)) bytes += plan.bytes();
  }
  return bytes;
}

std::vector<Place> share(const std::shared_ptr<const Snapshot>& snapshot, Cache& cache,
                         const std::vector<Plan>& plans, Use use, const Monitor& monitor) {
  const PollScope scope(monitor.poll);
  const std::vector<Part> parts = whole_parts(plans);
  snapshot->check_unchanged(parts);
  std::vector<Place> places(plans.size());
  std::vector<const Plan*> built;
  built.reserve(plans.size());
  std::vector<Part> direct;
  for (std::size_t i = 0; i < plans.size(); ++i) {
    const Plan& plan = plans[i];
    if (plan.elements == 0) continue;
    if (const auto offset = direct_offset(*snapshot, plan)) {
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

std::vector<Place> share_on_gpu(const std::shared_ptr<const Snapshot>& snapshot, Cache& cache,
                                const std::vector<Plan>& plans, Use use, const Monitor& monitor,
                                Home home, bool may_build) {
  const PollScope scope(monitor.poll);
  snapshot->check_unchanged(whole_parts(plans));
  std::vector<const Plan*> wanted;
  std::uint64_t bytes = 0;
  for (const Plan& plan : plans) {
    if (plan.elements > 0) wanted.push_back(&plan);
    bytes = std::min<std::uint64_t>(bytes + plan.bytes(), kBoundless);
  }
  try {
    auto placements = may_build ? cache.acquire(snapshot, wanted, use, monitor, home)
                                : cache.find(*snapshot, wanted, home, monitor.poll);
    if (!placements) throw GpuError(ErrorCode::unsupported, "no worker has shared them on the GPU");
    if (!may_build && !cache.make_way(*home.gpu, bytes)) {
      throw GpuError(ErrorCode::out_of_memory, "the GPU has no room for a second copy");
    }
    std::vector<Place> places(plans.size());
    for (std::size_t i = 0; i < wanted.size(); ++i) {
      places[wanted[i] - plans.data()].placement = std::move((*placements)[i]);
    }
    return places;
  } catch (const GpuError&) {
    // The placements are let go by now, so the shared copy too can give way to the private one.
    cache.make_way(*home.gpu, bytes);
    throw;
  }
}

std::uint64_t warm(const std::shared_ptr<const Snapshot>& snapshot, Cache& cache,
                   const std::vector<Plan>& plans, const Monitor& monitor) {
  share(snapshot, cache, plans, Use::batch, monitor);
  std::uint64_t bytes = 0;
  for (const Plan& plan : plans) bytes += plan.bytes();
  return bytes;
}

}  // namespace tensord
