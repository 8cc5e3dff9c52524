#include "store/os/pool.h"

#include <algorithm>
#include <condition_variable>
#include <list>
#include <mutex>
#include <thread>
#include <utility>

namespace tensord {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

struct Pool::Entry {
  std::function<bool()> turn;
  std::size_t running = 0;
  /// Counts the offers, so that a turn that found no work does not undo a later one.
  std::uint64_t offers = 0;
  bool is_in_rotation = false;
  std::condition_variable turn_ended{};
};

struct Pool::State {
  explicit State(std::size_t most) : size(most) {}

  /// The threads that are idle or making progress.
  std::size_t useful_threads() const {
    const auto long_ago = Clock::now() - 100ms;
    const auto recent = std::ranges::find_if(turns, [&](auto began) { return began > long_ago; });
    return threads - std::distance(turns.begin(), recent);
  }

  void remove(Entry& entry) {
    if (std::exchange(entry.is_in_rotation, false)) rotation.remove(&entry);
  }

  void serve() {
    std::unique_lock lock(mutex);
    auto next = rotation.end();
    // A job that is stuck has had its share, and does not get the replacements too.
    const auto find_job = [&] {
      next = std::ranges::find_if(rotation, [&](Entry* entry) { return entry->running < size; });
      return next != rotation.end();
    };
    while (useful_threads() <= size && offered.wait_for(lock, 1s, find_job)) {
      Entry& entry = **next;
      rotation.splice(rotation.end(), rotation, next);
      const std::uint64_t offers = entry.offers;
      const auto turn = turns.insert(turns.end(), Clock::now());
      ++entry.running;
      lock.unlock();
      const bool has_worked = entry.turn();
      lock.lock();
      turns.erase(turn);
      if (!has_worked && entry.offers == offers) remove(entry);
      if (--entry.running == 0) entry.turn_ended.notify_all();
    }
    --threads;
  }

  const std::size_t size;
  std::mutex mutex;
  std::condition_variable offered;
  std::list<Entry*> rotation;
  /// When each turn under way began, oldest first.
  std::list<Clock::time_point> turns;
  std::size_t threads = 0;
};

Pool::Pool(std::size_t threads) : state_(std::make_shared<State>(threads)) {}

std::size_t Pool::size() const { return state_->size; }

Pool::Job::Job(const Pool& pool, std::function<bool()> turn)
    : state_(pool.state_), entry_(new Entry{std::move(turn)}) {}

Pool::Job::~Job() {
  std::unique_lock lock(state_->mutex);
  state_->remove(*entry_);
  entry_->turn_ended.wait(lock, [&] { return entry_->running == 0; });
}

void Pool::Job::offer(std::size_t threads) {
  State& pool = *state_;
  const std::lock_guard lock(pool.mutex);
  ++entry_->offers;
  if (!std::exchange(entry_->is_in_rotation, true)) pool.rotation.push_back(entry_.get());
  const std::size_t idle = pool.threads - pool.turns.size();
  for (std::size_t i = 0; i < std::min(threads, idle); ++i) pool.offered.notify_one();
  try {
    for (std::size_t i = idle; i < threads && pool.useful_threads() < pool.size; ++i) {
      std::thread([state = state_] { state->serve(); }).detach();
      ++pool.threads;
    }
  } catch (const std::system_error&) {
    // At the limit on threads, the job's own thread does the work.
  }
}

}  // namespace tensord
