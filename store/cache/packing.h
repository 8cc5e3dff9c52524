// Which results go into which segment, and where.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "store/cache/segment.h"

namespace tensord {

struct Packing {
  /// One for each segment.
  std::vector<std::unique_ptr<Manifest>> manifests;
  /// What the segments take from the budget.
  std::uint64_t bytes = 0;
};

/// Enough for the norms and biases of any model.
inline constexpr std::uint64_t kSmallResultBytes = 64 << 10;

/// Lays results out once each, in the order of their sources, in segments of at most
/// `segment_bytes` or of one result.
///
/// A worker may keep the small results and drop the rest. So those that lie among one segment's
/// large results get a segment of their own, which follows it and is read from the same pages.
Packing pack(const std::shared_ptr<const Snapshot>& snapshot, std::vector<Plan> plans,
             std::uint64_t segment_bytes, Home home);

/// `plan`, which is of a whole tensor, and up to `room` bytes of the small tensors next to it in
/// its file. They stop at one that `is_cached`.
std::vector<Plan> with_neighbours(const Snapshot& snapshot, const Plan& plan, std::uint64_t room,
                                  const std::function<bool(const Plan&)>& is_cached);

}  // namespace tensord
