// The cache maps a result (version, entry, dtype, selection) to a place in a segment.
//
// A result is entered, with its segment reserved from the ledger, before any of it is decoded. So
// whoever asks next finds it and waits, and nothing is decoded twice. Requests that miss take turns
// at entering the results of one version. Those that hit wait for no turn.
#pragma once

#include <atomic>
#include <optional>

#include "store/cache/build.h"
#include "store/cache/census.h"

namespace tensord {

/// Hits and misses count results, and evictions and adoptions count segments.
struct CacheCounts : Residents::Totals {
  std::uint64_t hits = 0;
  std::uint64_t misses = 0;
  std::uint64_t decoded_bytes = 0;
  std::uint64_t adoptions = 0;
  std::uint64_t pinned_bytes = 0;
};

class Cache {
 public:
  using Gpus = std::vector<std::unique_ptr<GpuMemory>>;

  /// `depot` may be null.
  Cache(Ledger& ledger, DescribeHolder describe_holder, Depot* depot, Gpus gpus = {});

  const Gpus& gpus() const { return gpus_; }
  /// Throws a GpuError unless it is one of them.
  GpuMemory& gpu(const std::string& uuid) const;

  /// Takes in a segment that an earlier daemon built, or throws. One that another revision decoded
  /// is never served, and stays only while it is held.
  void adopt(Backing backing, const Label& label, Home home = {});

  bool has_results(const std::string& version) const { return residents_.contains(version); }

  /// A placement for each of `plans`, none of which is empty, in segments that are ready. Fails,
  /// with nothing evicted, if they cannot all fit.
  std::vector<Placement> acquire(const std::shared_ptr<const Snapshot>& snapshot,
                                 std::span<const Plan* const> plans, Use use,
                                 const Monitor& monitor, Home home = {});

  /// The same if all are there already, and else nothing.
  std::optional<std::vector<Placement>> find(const Snapshot& snapshot,
                                             std::span<const Plan* const> plans, Home home,
                                             const Poll& poll);

  /// Evicts until a worker could allocate that much of its own on the GPU. False if it still
  /// cannot.
  bool make_way(GpuMemory& gpu, std::uint64_t bytes);

  /// The result, if it is ready in main memory.
  std::optional<Placement> peek(const Snapshot& snapshot, const Plan& plan);

  /// The ids of the segments in main memory that are ready, and not retired.
  std::vector<std::uint64_t> segment_ids() const;

  /// One of those segments, which counts as a use of it. Null if it has been evicted.
  std::shared_ptr<Segment> use_segment(std::uint64_t id) { return residents_.use(id); }

  /// Evicts the unused segments of `version` or, if that is empty, all. Returns the bytes freed.
  std::uint64_t evict(const std::string& version);

  /// Marks the segments of a version that is gone, for trim to evict as each falls out of use.
  void retire(const std::string& version) { residents_.retire(version); }

  /// Evicts retired segments, those on a GPU that has run low, and as many more as it takes to
  /// leave at most `keep` bytes of main memory unused.
  void trim(std::uint64_t keep = UINT64_MAX);

  /// Says how much is kept by Placements that last, for refusals to mention.
  void set_pinned_bytes(std::uint64_t bytes) { pinned_bytes_ = bytes; }

  /// Those of segments are for `gpu` or, if that is null, for main memory.
  CacheCounts counts(const GpuMemory* gpu = nullptr) const;

  /// Of all segments, or of those in one memory.
  Census census(std::chrono::milliseconds patience) const;
  Census census(std::chrono::milliseconds patience, const GpuMemory* gpu) const;

 private:
  /// A request while it builds, which is when it can be stuck on a mount.
  struct Builder {
    std::vector<Placement>& placements;
    const std::vector<std::weak_ptr<Segment>>& work;
    const Monitor& monitor;
  };

  std::vector<std::weak_ptr<Segment>> place(const std::shared_ptr<const Snapshot>& snapshot,
                                            std::span<const Plan* const> plans, Use use, Home home,
                                            std::vector<Placement>& placements);
  Ledger& ledger_of(GpuMemory* gpu) const { return gpu != nullptr ? gpu->ledger() : ledger_; }
  std::shared_ptr<void> add_reclaimer(GpuMemory* gpu);
  [[noreturn]] void refuse(GpuMemory& gpu, std::uint64_t bytes) const;
  void build_for(const Builder& builder, const Snapshot& snapshot,
                 std::optional<std::uint32_t> run_at);
  Amount dismiss_deserted_builders(const GpuMemory* gpu);
  std::string describe_holders(const GpuMemory* gpu) const;

  Ledger& ledger_;
  const DescribeHolder describe_holder_;
  Depot* const depot_;
  const Gpus gpus_;
  Residents residents_;
  Turns<std::string> turns_;  ///< By version.
  std::mutex builders_mutex_;
  std::list<const Builder*> builders_;
  std::atomic<std::uint64_t> hits_ = 0;
  std::atomic<std::uint64_t> misses_ = 0;
  std::atomic<std::uint64_t> decoded_bytes_ = 0;
  std::atomic<std::uint64_t> adoptions_ = 0;
  std::atomic<std::uint64_t> pinned_bytes_ = 0;
  std::vector<std::shared_ptr<void>> reclaimers_;
};

}  // namespace tensord
