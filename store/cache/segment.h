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
struct Order {
  std::shared_ptr<const Snapshot> snapshot;
  std::vector<Plan> plans{};
  /// Where each plan's result goes.
  std::vector<std::uint64_t> offsets{};
  /// Where the last one ends.
  std::uint64_t end = 0;
  /// Whether it is for a get of one whole tensor, after which more such gets are likely.
  bool reads_ahead = false;

  std::uint64_t segment_size() const;
};

/// Shared memory that holds some results. It is filled once, by whoever takes its order, and is
/// sealed before anyone else sees it.
class Segment {
 public:
  enum class State { pending, ready, abandoned };

  explicit Segment(std::unique_ptr<Order> order);

  std::uint64_t id() const { return id_; }
  std::uint64_t size() const { return size_; }
  State state() const { return state_; }

  /// Null for all callers but the first, who must then publish or abandon the segment.
  std::unique_ptr<Order> take_order();
  void publish(Fd sealed, std::uint64_t huge_bytes);
  void abandon();

  /// Waits while the segment is pending, and returns whether it is ready.
  bool wait(const Poll& poll);

  /// These two need a segment that is ready.
  const Fd& file() const { return file_; }
  std::uint64_t huge_bytes() const { return huge_bytes_; }

 private:
  void settle(State state);

  const std::uint64_t id_;
  const std::uint64_t size_;
  Fd file_;
  std::uint64_t huge_bytes_ = 0;

  std::mutex mutex_;
  std::condition_variable settled_;
  std::unique_ptr<Order> order_;
  std::atomic<State> state_ = State::pending;
};

/// The memory of a segment while it is written. Threads may write different pieces at once.
class SegmentWriter {
 public:
  explicit SegmentWriter(std::uint64_t size);

  /// Has `produce` write `piece`, at an address that stands for the first part's offset.
  void write(Parts piece, const std::function<void(std::byte*)>& produce);

  /// Seals the memory and gives it to `segment`.
  void publish(Segment& segment);

 private:
  bool make_huge(std::uint64_t page);

  Fd file_;
  Mapping mapping_;
  std::atomic<std::uint64_t> huge_bytes_ = 0;
  /// Set when the kernel will give no huge pages, so that asking again is wasted.
  std::atomic<bool> refused_ = false;
};

}  // namespace tensord
