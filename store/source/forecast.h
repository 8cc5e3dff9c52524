#pragma once

#include <array>
#include <chrono>
#include <mutex>
#include <vector>

#include "store/plan/fill_stored.h"

namespace tensord {

/// Guesses what a worker that asks for one tensor at a time will want next.
///
/// Workers go through a checkpoint in the order of its data or of its names, give or take a few
/// tensors. The guess goes on in whichever order the gets have kept to, for a quarter of the bytes
/// that they have kept to it. So a few gets, or scattered ones, read little more than they need.
/// It starts afresh after a pause. Thread-safe.
class Forecast {
 public:
  explicit Forecast(const Index& index) : index_(index) {}

  /// Whether a run is under way.
  bool is_active() const;

  /// Hears that `parts` are read for a get of the tensor `number`. Returns up to `most` bytes.
  std::vector<FileRange> advance(std::uint32_t number, Parts parts, std::uint64_t most);

 private:
  using Clock = std::chrono::steady_clock;

  struct Sequence {
    std::vector<std::uint32_t> numbers;
    std::vector<std::uint32_t> places;
    /// Of the last get.
    std::uint32_t place = 0;
    std::uint64_t kept_bytes = 0;
  };

  void start_afresh();
  int passed_over(const Sequence& sequence, std::uint32_t place) const;

  const Index& index_;
  mutable std::mutex mutex_;
  std::array<Sequence, 2> sequences_;
  std::vector<bool> is_read_;
  Clock::time_point ends_{};
};

}  // namespace tensord
