#include "store/cache/census.h"

#include <algorithm>
#include <random>
#include <thread>

namespace tensord {

Census take_census(std::vector<Residents::Sighting> segments, std::chrono::milliseconds patience) {
  std::shuffle(segments.begin(), segments.end(), std::minstd_rand());
  const auto until = std::chrono::steady_clock::now() + patience;
  Census census;
  std::uint64_t sampled_bytes = 0;
  for (const Residents::Sighting& seen : segments) {
    census.bytes_by_version[*seen.version] += seen.size;
    const auto segment = seen.segment.lock();
    if (!segment || segment->state() != Segment::State::ready) continue;
    census.huge_bytes += segment->huge_bytes();
    if (!is_held(segment->file())) continue;
    census.held_bytes += seen.size;
    if (sampled_bytes > 0 && std::chrono::steady_clock::now() > until) continue;
    poll_thread();
    std::this_thread::yield();  // A worker's get is more urgent, if it waits for this core.
    sampled_bytes += seen.size;
    const std::vector<HolderId> holding = holders(segment->file());
    for (const HolderId holder : holding) census.bytes_by_holder[holder] += seen.size;
    if (!holding.empty()) census.saved_bytes += seen.size * (holding.size() - 1);
  }
  census.is_estimate = sampled_bytes < census.held_bytes;
  if (!census.is_estimate) return census;
  const double scale = static_cast<double>(census.held_bytes) / static_cast<double>(sampled_bytes);
  const auto scale_up = [&](std::uint64_t& bytes) { bytes = static_cast<double>(bytes) * scale; };
  scale_up(census.saved_bytes);
  for (auto& [holder, bytes] : census.bytes_by_holder) scale_up(bytes);
  return census;
}

}  // namespace tensord
