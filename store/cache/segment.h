#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <vector>

#include "store/cache/description.h"
#include "store/os/holds.h"

namespace tensord {

/// What a segment is to be filled with.
struct Manifest {
  /// It keeps the index that the plans point into.
  std::shared_ptr<const Snapshot> snapshot;
  Home home{};
  std::vector<Plan> plans{};
  /// Where each plan's result goes.
  std::vector<std::uint64_t> offsets{};
  /// Where the last one ends.
  std::uint64_t end = 0;

  std::uint64_t segment_size() const;

  /// Of a new segment for it.
  Description describe(std::shared_ptr<const Provenance> provenance) const;
};

/// The descriptors of a segment that is filled.
struct Backing {
  /// Only on a GPU. It is the first to enter the depot, and the last to leave.
  Deposited gpu_memory{};
  /// A sealed memory file, which has the label and the holds and, unless on a GPU, the results.
  Deposited file{};
  std::uint64_t huge_bytes = 0;
};

/// Shared memory that holds some results. It is filled once, by whoever claims it, and is
/// sealed before anyone else sees it.
class Segment {
 public:
  enum class State { pending, ready, abandoned };

  /// `reservation` is for its size and its descriptor. One that is built already has no manifest.
  Segment(Description description, std::shared_ptr<const Manifest> manifest,
          Reservation reservation);

  const Description& description() const { return description_; }
  std::uint64_t id() const { return description_.id; }
  std::uint64_t size() const { return description_.size; }
  /// Null in main memory.
  GpuMemory* gpu() const { return description_.home.gpu; }
  State state() const { return state_; }
  /// Where its results lie.
  const std::vector<Extent>& extents() const { return description_.extents; }
  /// As in Snapshot.
  std::optional<uid_t> owner() const { return description_.provenance->owner; }
  const DTypeSet& dtypes() const { return dtypes_; }

  /// Null once the segment has been claimed.
  std::shared_ptr<const Manifest> manifest();

  /// True for the first caller alone, who must then publish or abandon the segment.
  bool claim();
  /// The first of these two counts. Anyone may abandon a segment whose builder is stuck.
  void publish(Backing backing);
  void abandon();

  Reservation& reservation() { return reservation_; }

  /// Waits while the segment is pending, and returns whether it is ready.
  bool wait(const Poll& poll);

  /// These need a segment that is ready.
  const Fd& file() const { return backing_.file.file; }
  const Fd& gpu_memory() const { return backing_.gpu_memory.file; }
  std::uint64_t huge_bytes() const { return backing_.huge_bytes; }

 private:
  const Description description_;
  DTypeSet dtypes_;
  Reservation reservation_;
  Backing backing_;

  std::mutex mutex_;
  std::condition_variable settled_;
  std::shared_ptr<const Manifest> manifest_;
  std::atomic<State> state_ = State::pending;
};

}  // namespace tensord
