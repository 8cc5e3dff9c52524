#include "store/source/depth.h"

#include <algorithm>

namespace tensord {
namespace {

constexpr std::size_t kMaxReads = 32;
/// Bytes a second that no single head delivers.
constexpr double kBeyondOneHead = 400e6;
/// How much faster twice the depth must be.
constexpr double kWorthwhile = 1.15;
/// Over less time, the rate is mostly noise.
constexpr std::chrono::milliseconds kShortestTrial{100};
/// Storage gets busier and idler, so after this many trials the depth is found again.
constexpr int kRestingTrials = 32;

double rate(std::uint64_t bytes, Depth::Clock::duration time) {
  return static_cast<double>(bytes) / std::chrono::duration<double>(time).count();
}

}  // namespace

bool Depth::admits(std::size_t reads, std::uint64_t bytes) const {
  return reads == 0 || (is_parallel_ && reads < kMaxReads && bytes < bytes_);
}

void Depth::note_read(std::uint64_t bytes, Clock::time_point began, Clock::time_point ended,
                      bool is_backlogged) {
  if (rate(bytes, ended - began) > kBeyondOneHead) {
    // One read at a time would leave fast storage idle between them.
    is_parallel_ = true;
    bytes_ = std::max(bytes_, std::min(2 * least_, most_));
  }
  if (!is_parallel_) return;
  if (trial_began_ == Clock::time_point()) trial_began_ = began;
  trial_bytes_ += bytes;
  if (began >= trial_began_) trial_own_bytes_ += bytes;
  if (is_backlogged && (trial_own_bytes_ < bytes_ || ended - trial_began_ < kShortestTrial)) return;
  // With nothing waiting, the rate was the readers' and says nothing of the device.
  if (is_backlogged) judge(rate(trial_bytes_, ended - trial_began_));
  trial_began_ = is_backlogged ? ended : Clock::time_point();
  trial_bytes_ = trial_own_bytes_ = 0;
}

void Depth::judge(double rate) {
  const bool has_gained = rate > rate_below_ * kWorthwhile;
  if (trials_to_rest_ > 0) {
    if (--trials_to_rest_ == 0) bytes_ = std::max(bytes_ / 2, least_);
  } else if (has_gained && 2 * bytes_ <= most_) {
    rate_below_ = rate;
    bytes_ *= 2;
  } else {
    // Depth that neither gains nor loses stays, since it evens out the gaps between reads.
    if (rate * kWorthwhile < rate_below_) bytes_ /= 2;
    rate_below_ = 0;
    trials_to_rest_ = kRestingTrials;
  }
}

}  // namespace tensord
