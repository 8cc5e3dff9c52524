// The threads that decode, shared by all requests.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>

namespace tensord {

/// Threads that take short turns at each job in rotation, so that a long job holds up no other.
///
/// They start when there is work, and end after a second without any. One whose turn lasts far too
/// long, as on a hung mount, no longer counts, and another takes its place.
class Pool {
  struct State;
  struct Entry;

 public:
  explicit Pool(std::size_t threads);

  std::size_t size() const;

  /// Work that the pool may help with for as long as this exists.
  class Job {
   public:
    /// `turn` does a few milliseconds of the work, and returns false if it found none. Several
    /// threads call it at once. It must not throw.
    Job(const Pool& pool, std::function<bool()> turn);
    Job(const Job&) = delete;
    Job& operator=(const Job&) = delete;

    /// Waits for the turns under way.
    ~Job();

    /// Says that there is work for that many threads.
    void offer(std::size_t threads);

   private:
    const std::shared_ptr<State> state_;
    const std::unique_ptr<Entry> entry_;
  };

 private:
  /// Copies of the pool share it, and so do the threads, which may outlast them.
  const std::shared_ptr<State> state_;
};

}  // namespace tensord
