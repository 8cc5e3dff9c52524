#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>

#include "store/cache/segment.h"

namespace tensord {

/// How long work stays in touch with its caller. Both are called on the caller's thread only.
struct Watch {
  Poll poll = [] {};
  std::function<void(std::uint64_t done, std::uint64_t total)> progress{};
};

/// Fills and publishes those of `segments` whose order nobody else takes first. If it throws, it
/// has abandoned the rest.
///
/// The calling thread reads the source in order, so that a disk's head never seeks, and other
/// cores decode behind it. The caller decodes too, so it never depends on a core being free.
void build(std::span<const std::shared_ptr<Segment>> segments, const Watch& watch);

}  // namespace tensord
