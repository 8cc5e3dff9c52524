// Waiting that can be cancelled.
#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <set>
#include <utility>

namespace tensord {

/// A function that long work calls now and then. It throws if the work should stop.
using Poll = std::function<void()>;

/// How soon anything that waits notices a deadline, a cancellation or a caller that has gone.
inline constexpr std::chrono::milliseconds kPollInterval{20};

/// Makes `poll` the calling thread's own while it exists. Parsers, decoders and the ledger lie too
/// deep to be handed one, and call the functions below.
class PollScope {
 public:
  explicit PollScope(const Poll& poll);
  explicit PollScope(Poll&&) = delete;
  PollScope(const PollScope&) = delete;
  PollScope& operator=(const PollScope&) = delete;
  ~PollScope();

 private:
  const Poll* const outer_;
};

/// The calling thread's poll, or one that does nothing.
const Poll& thread_poll();

inline void poll_thread() { thread_poll()(); }

/// Does so now and then, which is cheap enough for each turn of any loop.
void poll_sometimes();

/// Waits until done(). Calls `poll`, which may throw, now and then, with the lock released.
template <typename Done>
void wait_polling(std::condition_variable& changed, std::unique_lock<std::mutex>& lock,
                  const Poll& poll, const Done& done) {
  while (!changed.wait_for(lock, kPollInterval, done)) {
    lock.unlock();
    poll();
    lock.lock();
  }
}

/// Runs an action when its scope ends.
template <typename Action>
class AtExit {
 public:
  explicit AtExit(Action action) : action_(std::move(action)) {}
  AtExit(const AtExit&) = delete;
  AtExit& operator=(const AtExit&) = delete;
  ~AtExit() { action_(); }

 private:
  Action action_;
};

/// Lets one thread at a time work on each key, so that the others find the work done.
template <typename Key>
class Turns {
 public:
  /// Waits for the key's turn, which lasts as long as the result.
  [[nodiscard]] auto take(const Key& key, const Poll& poll) {
    std::unique_lock lock(mutex_);
    wait_polling(ended_, lock, poll, [&] { return !taken_.contains(key); });
    taken_.insert(key);
    return AtExit([this, key] {
      const std::lock_guard relock(mutex_);
      taken_.erase(key);
      ended_.notify_all();
    });
  }

 private:
  std::mutex mutex_;
  std::condition_variable ended_;
  std::set<Key> taken_;
};

}  // namespace tensord
