// The cache maps a result (version, entry, dtype, selection) to a place in a segment.
//
// A result enters the map under the lock, with its segment's bytes taken from the budget, before
// any of it is decoded. So whoever asks next finds it and waits, and nothing is decoded twice.
//
// A segment is in use while a request has a Placement in it, or a client holds it (os/holds.h).
// Placements are made only under the lock, and holds only through Placements, so a segment that is
// found unused under the lock stays so. Only such segments are evicted.
#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "store/cache/build.h"
#include "store/cache/segment.h"

namespace tensord {

/// Where a result lies.
struct Placement {
  std::shared_ptr<Segment> segment{};
  std::uint64_t offset = 0;
};

struct CacheOptions {
  std::uint64_t budget = 0;
  /// Each takes a descriptor.
  std::size_t max_segments = 0;
  /// How much more the machine can give. Negative if it is short.
  std::function<std::int64_t()> spare_memory;
  std::function<std::string(HolderId)> describe_holder;
};

struct CacheUsage {
  std::uint64_t budget = 0;
  std::uint64_t segments = 0;
  std::uint64_t bytes = 0;
  std::uint64_t huge_bytes = 0;
  std::uint64_t held_bytes = 0;
  /// What private copies for each holder would take, beyond the one shared copy.
  std::uint64_t saved_bytes = 0;
  std::map<HolderId, std::uint64_t> bytes_by_holder;
  std::map<std::string, std::uint64_t> bytes_by_version;
  /// Since the start. Hits and misses count results, and evictions count segments.
  std::uint64_t hits = 0;
  std::uint64_t misses = 0;
  std::uint64_t decoded_bytes = 0;
  std::uint64_t evictions = 0;
};

class Cache {
 public:
  explicit Cache(CacheOptions options);
  ~Cache();

  /// A placement for each of `plans`, none of which is empty, in segments that are ready. Fails at
  /// once, with nothing evicted, if they cannot all fit.
  std::vector<Placement> acquire(const std::shared_ptr<const Snapshot>& snapshot,
                                 std::span<const Plan* const> plans, Use use,
                                 const Monitor& monitor);

  /// The result, if it is ready.
  std::optional<Placement> peek(const Snapshot& snapshot, const Plan& plan);

  /// The ids of the segments that are ready, from the least recently used.
  std::vector<std::uint64_t> segment_ids() const;

  /// One of those segments, which counts as a use of it. Null if it has been evicted.
  std::shared_ptr<Segment> use_segment(std::uint64_t id);

  /// Evicts the unused segments of `version` or, if that is empty, all. Returns the bytes freed.
  std::uint64_t evict(const std::string& version);

  /// Marks the segments of a version that is gone, for trim to evict as each falls out of use.
  void retire(const std::string& version);

  /// Evicts retired segments, and as many more as it takes to relieve a machine that is short of
  /// memory and to leave at most `keep` bytes unused.
  void trim(std::uint64_t keep = UINT64_MAX);

  CacheUsage usage() const;

 private:
  struct Results;
  struct Resident;
  using Residents = std::list<Resident>;

  std::optional<Placement> find(Results& results, const Plan& plan, Use use);
  std::vector<std::shared_ptr<Segment>> place(const std::shared_ptr<const Snapshot>& snapshot,
                                              std::span<const Plan* const> plans, Use use,
                                              std::vector<Placement>& placements);
  bool make_room(std::uint64_t bytes, std::size_t segments, std::int64_t spare, Residents& evicted);
  [[noreturn]] void refuse(std::uint64_t bytes, std::size_t segments, std::int64_t spare) const;
  void remove(Residents::iterator resident, Residents& evicted);
  template <typename Choose>
  std::uint64_t evict_if(const Choose& choose);
  CacheUsage measure() const;

  const CacheOptions options_;
  /// What a segment grows to before another is begun.
  const std::uint64_t segment_bytes_;

  mutable std::mutex mutex_;
  std::map<std::string, std::weak_ptr<Results>> results_;  ///< By version.
  Residents residents_;                                    ///< Least recently used first.
  std::map<std::uint64_t, Residents::iterator> by_id_;
  CacheUsage totals_;  ///< Only `bytes` and the counts.
};

}  // namespace tensord
