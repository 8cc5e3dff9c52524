// The one record of the calls that a service has answered. GetStats reports its sums, and the
// metrics port reports it by transport.
#pragma once

#include <array>
#include <cstdint>
#include <limits>
#include <map>

#include "proto/method.h"
#include "tensord/error.h"

namespace tensord {

/// The upper bounds of the latency histogram, in seconds.
inline constexpr auto kLatencyBounds = std::to_array<double>(
    {1e-5, 1e-4, 1e-3, 0.01, 0.1, 1, 10, 100, std::numeric_limits<double>::infinity()});

/// For one transport. A cancelled call counts neither as an error nor in the latency, because
/// cancelling is how a hold normally ends, after any length of time.
struct CallCounts {
  struct OfMethod {
    std::uint64_t started = 0;
    /// For each of kLatencyBounds, how many calls took no longer.
    std::array<std::uint64_t, kLatencyBounds.size()> ended_within{};
    double seconds = 0;
  };

  std::map<Method, OfMethod> methods;
  std::map<ErrorCode, std::uint64_t> errors;
  std::uint64_t served_bytes = 0;
};

}  // namespace tensord
