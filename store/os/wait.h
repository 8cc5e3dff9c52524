#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <utility>

namespace tensord {

/// How soon anything that waits notices a deadline, a cancellation or a caller that has gone.
inline constexpr std::chrono::milliseconds kPollInterval{20};

/// Waits until done(). Calls `poll`, which may throw, now and then, with the lock released.
template <typename Done>
void wait_polling(std::condition_variable& changed, std::unique_lock<std::mutex>& lock,
                  const std::function<void()>& poll, const Done& done) {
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

}  // namespace tensord
