#pragma once

#include <chrono>
#include <functional>
#include <mutex>
#include <optional>

#include "client/link.h"

namespace tensord {

/// The origin is the daemon that --upstream names. This class connects to it, and retries requests
/// while it is out of reach. Thread-safe.
///
/// All requests share one record of when the outage began, and their timeouts count from then.
/// Workers that want the same tensor fetch it one after another, so if each had a timeout of its
/// own, the last would fail only after all the others' had passed.
class Origin {
 public:
  using Clock = std::chrono::steady_clock;

  /// What an attempt is given.
  struct Turn {
    /// The attempt must run this while it waits.
    Poll poll;
    /// The attempt runs this when it has received data that a retry would not ask for again, which
    /// restarts the timeout.
    std::function<void()> progressed;
  };
  using Attempt = std::function<void(const Turn&)>;

  Origin(const ConnectOptions& options, Clock::duration timeout)
      : link_(options), timeout_(timeout) {}

  Link& link() { return link_; }
  Clock::duration timeout() const { return timeout_; }

  /// Whether the latest attempt of any request failed to reach the origin, within the last
  /// timeout().
  bool is_down();

  /// Makes one attempt. Its errors come out with "upstream: " before them.
  void try_once(const Poll& poll, const Attempt& attempt);

  /// Repeats an attempt until it reaches the origin, or has made no progress for the timeout.
  void persist(const Poll& poll, const Attempt& attempt);

 private:
  struct Outage {
    Clock::time_point since;
    Clock::time_point confirmed;  ///< When an attempt last failed.
    /// Whether attempts fail slowly, as when packets are dropped. At a closed port they fail at
    /// once.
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
