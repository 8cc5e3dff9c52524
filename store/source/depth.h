#pragma once

#include <chrono>
#include <cstdint>

namespace tensord {

/// Learns from the timing of reads how much to ask of one device at once.
///
/// A hard disk must get one read at a time, or its head seeks between them. So there is one read
/// until the device shows that it is no single head. From then on, the bytes in flight are doubled
/// for as long as that adds throughput. Not thread-safe.
class Depth {
 public:
  using Clock = std::chrono::steady_clock;

  /// The bytes in flight stay from `least`, the size of one large read, to `most`.
  Depth(std::uint64_t least, std::uint64_t most) : least_(least), most_(most), bytes_(least) {}

  std::uint64_t bytes() const { return bytes_; }

  /// Whether another read may start beside those in flight.
  bool admits(std::size_t reads, std::uint64_t bytes) const;

  /// Hears of a read that has ended, and of whether others were waiting to start.
  void note_read(std::uint64_t bytes, Clock::time_point began, Clock::time_point ended,
                 bool is_backlogged);

  /// For storage that is known to be no single head.
  void allow_parallel() { is_parallel_ = true; }

 private:
  void judge(double rate);

  const std::uint64_t least_;
  const std::uint64_t most_;
  std::uint64_t bytes_;
  bool is_parallel_ = false;

  // A trial measures one depth, until reads of that many bytes have begun and ended within it.
  Clock::time_point trial_began_{};
  std::uint64_t trial_bytes_ = 0;
  std::uint64_t trial_own_bytes_ = 0;
  /// The rate at half this depth, while the depth is being raised.
  double rate_below_ = 0;
  int trials_to_rest_ = 0;
};

}  // namespace tensord
