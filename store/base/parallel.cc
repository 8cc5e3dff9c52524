#include "store/base/parallel.h"

#include <atomic>
#include <future>
#include <vector>

#include "store/base/fail.h"

namespace tensord {

void in_parallel(std::size_t threads, const Poll& poll,
                 const std::function<void(const Poll&)>& work) {
  std::atomic<bool> has_failed = false;
  std::atomic<bool> has_run_out = false;
  std::exception_ptr failure;
  const auto keeping_failure = [&](const auto& action) {
    try {
      action();
    } catch (...) {
      if (!has_failed.exchange(true)) failure = std::current_exception();
    }
  };
  const Poll stop_on_failure = [&] {
    if (has_failed) fail(ErrorCode::cancelled, "another thread failed");
  };
  const Poll callers_poll = [&] {
    stop_on_failure();
    poll();
  };

  std::vector<std::future<void>> others;
  try {
    while (others.size() + 1 < threads && !has_run_out) {
      others.push_back(std::async(std::launch::async, keeping_failure, [&] {
        const PollScope scope(stop_on_failure);
        work(stop_on_failure);
        has_run_out = true;
      }));
    }
  } catch (const std::system_error&) {
    // At the limit on threads, those that have started do the work.
  }
  keeping_failure([&] {
    const PollScope scope(callers_poll);
    work(callers_poll);
  });
  for (const std::future<void>& other : others) {
    while (other.wait_for(kPollInterval) == std::future_status::timeout) {
      keeping_failure(callers_poll);
    }
  }
  if (failure) std::rethrow_exception(failure);
}

void for_each_in_parallel(std::size_t count, std::size_t threads, const Poll& poll,
                          const std::function<void(std::size_t)>& work) {
  std::atomic<std::size_t> next = 0;
  in_parallel(std::min(count, threads), poll, [&](const Poll& own_poll) {
    for (std::size_t taken = 0; (taken = next++) < count;) {
      own_poll();
      work(taken);
    }
  });
}

}  // namespace tensord
