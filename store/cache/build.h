#pragma once

#include "store/cache/segment.h"

namespace tensord {

/// How long work stays in touch with its caller.
struct Monitor {
  /// These two run on the thread that does the work.
  Poll poll = [] {};
  std::function<void(std::uint64_t done, std::uint64_t total)> progress{};
  /// Any thread may ask this, for work that is stuck on a mount and cannot poll.
  std::function<bool()> has_gone{};
};

/// Fills from `snapshot`, and publishes, those of `segments` that nobody else claims first. If it
/// throws, it has abandoned the rest. It keeps none of them alive. `run_at` is as in ReadRequest,
/// and `depot` may be null.
void build(const Snapshot& snapshot, std::span<const std::weak_ptr<Segment>> segments,
           std::optional<std::uint32_t> run_at, const Monitor& monitor, Depot* depot);

}  // namespace tensord
