#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <vector>

#include "store/os/holds.h"
#include "store/source/snapshot.h"

namespace tensord {

/// What a segment is to be filled with.
struct Manifest {
  /// It keeps the index that the plans point into.
  std::shared_ptr<const Snapshot> snapshot;
  std::vector<Plan> plans{};
  /// Where each plan's result goes.
  std::vector<std::uint64_t> offsets{};
  /// Where the last one ends.
  std::uint64_t end = 0;

  std::uint64_t segment_size() const;
  std::vector<Extent> extents() const;
};

/// Shared memory that holds some results. It is filled once, by whoever claims it, and is
/// sealed before anyone else sees it.
class Segment {
 public:
  enum class State { pending, ready, abandoned };

  /// `reservation` is for its size and its descriptor.
  Segment(std::shared_ptr<const Manifest> manifest, Reservation reservation);

  std::uint64_t id() const { return id_; }
  std::uint64_t size() const { return size_; }
  State state() const { return state_; }
  /// Where its results lie.
  const std::vector<Extent>& extents() const { return extents_; }
  /// As in Snapshot.
  std::optional<uid_t> owner() const { return owner_; }

  /// Null once the segment has been claimed.
  std::shared_ptr<const Manifest> manifest();

  /// True for the first caller alone, who must then publish or abandon the segment.
  bool claim();
  /// The first of these two counts. Anyone may abandon a segment whose builder is stuck.
  void publish(Fd sealed, std::uint64_t huge_bytes);
  void abandon();

  Reservation& reservation() { return reservation_; }

  /// Waits while the segment is pending, and returns whether it is ready.
  bool wait(const Poll& poll);

  /// These two need a segment that is ready.
  const Fd& file() const { return file_; }
  std::uint64_t huge_bytes() const { return huge_bytes_; }

 private:
  const std::uint64_t id_;
  const std::uint64_t size_;
  const std::vector<Extent> extents_;
  const std::optional<uid_t> owner_;
  Reservation reservation_;
  Fd file_;
  std::uint64_t huge_bytes_ = 0;

  std::mutex mutex_;
  std::condition_variable settled_;
  std::shared_ptr<const Manifest> manifest_;
  std::atomic<State> state_ = State::pending;
};

}  // namespace tensord
