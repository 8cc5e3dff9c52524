#include "store/cache/census.h"

#include <algorithm>
#include <random>
#include <thread>

namespace tensord {
namespace {

/// Of one version's segments.
struct Sample {
  std::uint64_t held_bytes = 0;
  std::uint64_t counted_bytes = 0;
};

}  // namespace

std::map<HolderId, std::uint64_t> Census::bytes_by_holder() const {
  std::map<HolderId, std::uint64_t> all;
  for (const auto& [key, version] : versions) {
    for (const auto& [holder, share] : version.holders) all[holder] += share.bytes;
  }
  return all;
}

Census take_census(std::vector<Residents::Sighting> segments, std::chrono::milliseconds patience) {
  std::shuffle(segments.begin(), segments.end(), std::minstd_rand());
  const auto until = std::chrono::steady_clock::now() + patience;
  Census census;
  std::map<Census::Version*, Sample> samples;
  for (const auto& [weak, is_retired, gpu] : segments) {
    // A worker's get is more urgent, if it waits for this core.
    std::this_thread::yield();
    poll_sometimes();
    const auto segment = weak.lock();
    if (!segment) continue;
    const auto& provenance = segment->description().provenance;
    Census::Version& version = census.versions[provenance->content_key];
    version.provenance = provenance;
    version.is_retired = is_retired;
    version.bytes += segment->size();
    if (segment->state() != Segment::State::ready) continue;
    census.huge_bytes += segment->huge_bytes();
    if (!is_held(segment->file())) continue;
    Sample& sample = samples[&version];
    sample.held_bytes += segment->size();
    if (sample.counted_bytes > 0 && std::chrono::steady_clock::now() > until) continue;
    sample.counted_bytes += segment->size();
    for (const HolderId holder : holders(segment->file())) {
      version.holders[holder].bytes += segment->size();
      version.holders[holder].dtypes |= segment->dtypes();
    }
  }
  for (const auto& [version, sample] : samples) {
    census.is_estimate |= sample.counted_bytes < sample.held_bytes;
    census.held_bytes += sample.held_bytes;
    const double scale =
        static_cast<double>(sample.held_bytes) / static_cast<double>(sample.counted_bytes);
    std::uint64_t copies = 0;
    for (auto& [holder, share] : version->holders) {
      copies += share.bytes = static_cast<double>(share.bytes) * scale;
    }
    census.saved_bytes += copies - std::min(copies, sample.held_bytes);
  }
  return census;
}

}  // namespace tensord
