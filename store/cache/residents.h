// The segments in the cache, the results in each, and which of them can go.
//
// A segment is in use while a request has a Placement in it, or a client holds it (os/holds.h).
// Placements are made only under the lock, and holds only through Placements. So a segment that had
// no Placement, and that the kernel then found unheld, is unused until it is next placed. That lets
// the kernel be asked with the lock released. Only such segments are evicted.
#pragma once

#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "store/cache/packing.h"

namespace tensord {

/// Where a result lies. It keeps the segment from being evicted.
struct Placement {
  std::shared_ptr<Segment> segment{};
  std::uint64_t offset = 0;
};

/// Thread-safe. It makes no system call under its lock.
class Residents {
 public:
  /// A way to look at a segment that is no use of it.
  struct Sighting {
    std::weak_ptr<const Segment> segment;
    bool is_retired;
    const GpuMemory* gpu;
  };

  struct Totals {
    std::uint64_t segments = 0;
    std::uint64_t bytes = 0;
    std::uint64_t evictions = 0;
  };

  Residents();
  ~Residents();

  /// Fills each empty one of `placements` whose result is here, ready or not.
  void find(const std::string& version, Home home, std::span<const Plan* const> plans, Use use,
            std::span<Placement> placements);

  bool contains(const std::string& version) const;
  bool contains(const std::string& version, Home home, const Plan& plan) const;

  /// The bytes of the whole tensors that were asked for one at a time.
  std::uint64_t single_bytes(const std::string& version, Home home) const;

  /// Returns a use of the segment. `tables` is for what it takes here. A result that is here
  /// already keeps its place.
  std::shared_ptr<Segment> add(const std::shared_ptr<Segment>& segment, Reservation tables);

  /// A use of a segment. Null if it has been evicted.
  std::shared_ptr<Segment> use(std::uint64_t id);

  /// Removes the segment if it has been abandoned.
  void remove_abandoned(std::uint64_t id);

  /// Evicts unused segments of `gpu`, or of main memory if that is null, from the least recently
  /// used, until they come to `wanted`. Returns what they come to. A trial only counts.
  Amount evict(const GpuMemory* gpu, Amount wanted, bool is_trial);

  /// Evicts the unused segments of `version` or, if that is empty, all. Returns their bytes.
  std::uint64_t evict(const std::string& version);

  /// Marks the segments of a version that is gone.
  void retire(const std::string& version);

  /// Evicts the unused ones of those, and looks whether some held segments have been let go.
  void tidy();

  std::vector<Sighting> sightings() const;
  Totals totals(const GpuMemory* gpu) const;

 private:
  struct Results;
  struct Resident;
  struct Look;
  using List = std::list<Resident>;
  using Lock = std::unique_lock<std::mutex>;
  using Choice = std::function<bool(const Resident&)>;

  std::shared_ptr<Segment> use(List::iterator resident);
  void ask_kernel(const std::vector<Look>& looks, Lock& lock);
  void look_at_held(std::size_t count, const Choice& choice, Lock& lock);
  std::vector<Look> find_unused(Amount wanted, const Choice& choice);
  Amount evict(Amount wanted, bool is_trial, const Choice& choice);
  bool remove_if(std::uint64_t id, const Choice& choice);

  mutable std::mutex mutex_;
  std::map<std::string, std::weak_ptr<Results>> results_;  ///< By version.
  std::set<std::string> retired_;
  /// Those that were held when last looked at, and have not been placed since. A miss looks at only
  /// a few of them, unless the others do not make room.
  List held_;
  List others_;  ///< Least recently used first.
  std::map<std::uint64_t, List::iterator> by_id_;
  std::uint64_t clock_ = 0;
  std::map<const GpuMemory*, Totals> totals_;
};

}  // namespace tensord
