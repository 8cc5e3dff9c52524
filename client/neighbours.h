#pragma once

#include <atomic>
#include <chrono>
#include <mutex>
#include <optional>
#include <string>
#include <unordered_map>

#include "client/mapper.h"
#include "tensord/checkpoint.h"

namespace tensord {

/// Where tensors lie in the segments that a worker has mapped already.
///
/// A worker that gets thousands of small tensors one at a time would spend its time on round trips.
/// Once it has taken a few from a mapping, the daemon lists the others there, and their gets need
/// no daemon. This holds no segment: a place is of use only while some tensor keeps the mapping.
/// One get in every kPollInterval still goes to the daemon, which notices if the file has changed.
///
/// Thread-safe. It never waits for its lock, so a fork can leave that held.
class Neighbours {
 public:
  /// How a whole tensor is asked for.
  struct Wish {
    std::optional<DType> dtype;
    bool read_only = false;
  };

  struct Place {
    std::uint64_t segment = 0;
    std::uint64_t offset = 0;
  };

  /// Counts a get that the daemon answered from `segment`, which holds `results`. Returns whether
  /// the time has come to list that segment.
  bool count_get(Mapper& mapper, std::uint64_t segment, std::uint64_t results, const Wish& wish);

  void add(TensorInfo tensor, Place place, const Wish& wish);

  /// The tensor, if it is listed, mapped and pristine.
  std::optional<Tensor> take(Mapper& mapper, const std::string& name, const Wish& wish);

 private:
  struct Listed {
    std::optional<DType> asked;
    DType dtype;
    Shape shape;
    Place place;
  };

  std::atomic<std::uint64_t> gets_ = 0;
  std::atomic<std::chrono::steady_clock::time_point> trusted_until_{};
  std::mutex mutex_;
  std::unordered_map<std::string, Listed> listed_;
};

}  // namespace tensord
