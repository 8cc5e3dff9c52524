#pragma once

#include "store/cache/segment.h"

namespace tensord {

/// How long work stays in touch with its caller. Both are called on the caller's thread only.
struct Monitor {
  Poll poll = [] {};
  std::function<void(std::uint64_t done, std::uint64_t total)> progress{};
};

/// Fills from `snapshot`, and publishes, those of `segments` that nobody else claims first. If it
/// throws, it has abandoned the rest. `run_at` is as in ReadRequest.
void build(const Snapshot& snapshot, std::span<const std::shared_ptr<Segment>> segments,
           std::optional<std::uint32_t> run_at, const Monitor& monitor);

}  // namespace tensord
