#pragma once

#include <chrono>
#include <functional>
#include <mutex>
#include <optional>

#include "client/link.h"

namespace tensord {

/// The daemon upstream: a link to it, and one account of its outage that all requests share.
///
/// Workers that want the same tensor take turns at fetching it. With a clock for each, the last of
/// them would fail only after every other's timeout. Thread-safe.
class Origin {
 public:
  using Clock = std::chrono::steady_clock;

  struct Turn {
    /// For the attempt's calls to run while they wait.
    Poll poll;
    /// For it to run on getting something that no retry will ask for again.
    std::function<void()> progressed;
  };
  using Attempt = std::function<void(const Turn&)>;

  Origin(const ConnectOptions& options, Clock::duration timeout)
      : link_(options), timeout_(timeout) {}

  Link& link() { return link_; }
  Clock::duration timeout() const { return timeout_; }

  /// Whether the last attempt, by any request, found the origin out of reach, and not long ago.
  bool is_down();

  /// Makes one attempt. Its errors come out with "upstream: " before them.
  void try_once(const Poll& poll, const Attempt& attempt);

  /// Repeats an attempt until it reaches the origin, or has made no progress for the timeout.
  void persist(const Poll& poll, const Attempt& attempt);

 private:
  struct Outage {
    Clock::time_point since;
    Clock::time_point confirmed;
    /// Whether attempts take long to fail, as on a dead link, and unlike at a closed port.
    bool is_silent;
    std::string cause;
  };

  std::optional<Outage> outage();
  void note_contact();
  void note_failure(Clock::time_point attempted, const std::string& cause);

  Link link_;
  const Clock::duration timeout_;
  std::mutex mutex_;
  std::optional<Outage> outage_;
};

}  // namespace tensord
