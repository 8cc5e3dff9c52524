#include "store/source/reading.h"

#include <algorithm>
#include <deque>
#include <list>

#include "store/plan/pieces.h"

namespace tensord {
namespace {

/// The most pieces that a thread takes at once: about 2 ms of work for each use of the lock.
constexpr std::size_t kTurnPieces = 8;

/// A target that has been claimed and is not complete.
struct Open {
  struct Slot {
    Supply::Piece piece;
    bool is_written = false;
  };

  Target& target;
  Pieces uncut;
  bool is_all_cut = false;
  /// The pieces that are not retired. The first `taken` have gone to threads, and the first
  /// `arrived` have their bytes. Only the calling thread adds or removes any.
  std::deque<Slot> slots{};
  std::size_t arrived = 0;
  std::size_t taken = 0;
  std::size_t writers = 0;
};

class Reading {
 public:
  Reading(const ReadRequest& request, Supply& supply, const Pool& pool, const ReadingHooks& hooks)
      : request_(request),
        supply_(supply),
        hooks_(hooks),
        threads_(request.ordered_piece_bytes ? 1 : pool.size() + 1),
        job_(pool, [this] { return help(); }) {}

  ~Reading() { is_stopped_ = true; }

  void run() {
    while (true) {
      request_.poll();
      retire_written();
      prepare_more();
      if (open_.empty() && is_all_prepared_) return;
      const std::size_t ready = note_arrivals();
      if (ready > 1 && threads_ > 1) job_.offer(ready - 1);
      if (!take_turn(request_.poll)) wait();
    }
  }

 private:
  void prepare_more() {
    // Enough for every thread, in several segments.
    const std::size_t most = threads_ == 1 ? 256 : 256 + 4 * kTurnPieces * threads_;
    // With nothing else to do it takes one piece in any case, so that no limit can stall it.
    while (!is_all_prepared_ && unretired_ < most && (supply_.wants_more() || unretired_ == 0)) {
      prepare_piece();
    }
    supply_.start();
  }

  void prepare_piece() {
    if (!open_.empty() && !open_.back().is_all_cut) {
      Open& open = open_.back();
      Supply::Piece piece = supply_.prepare(open.uncut.next());
      const std::lock_guard lock(mutex_);
      open.slots.push_back({std::move(piece)});
      ++unretired_;
      open.is_all_cut = open.uncut.is_done();
    } else if (next_target_ < request_.targets.size()) {
      Target& target = *request_.targets[next_target_++];
      if (!target.claim()) return;
      const std::lock_guard lock(mutex_);
      open_.push_back({target, {target.parts(), request_.ordered_piece_bytes.value_or(kHugePage)}});
    } else {
      is_all_prepared_ = true;
      supply_.finish(hooks_.ahead());
    }
  }

  /// Returns how many pieces are ready to be taken.
  std::size_t note_arrivals() {
    std::size_t ready = 0;
    for (Open& open : open_) {
      std::size_t arrived = open.arrived;
      while (arrived < open.slots.size() && open.slots[arrived].piece.has_arrived()) ++arrived;
      const std::lock_guard lock(mutex_);
      ready_ += arrived - std::exchange(open.arrived, arrived);
      ready = ready_;
    }
    return ready;
  }

  /// Writes a few pieces. Returns false if none is ready.
  bool take_turn(const Poll& poll) {
    std::unique_lock lock(mutex_);
    if (ready_ == 0) return false;
    // Writes to one memory file take turns in the kernel, so threads keep to different targets.
    Open& open = *std::ranges::min_element(open_, {}, [](const Open& each) {
      return each.taken == each.arrived ? SIZE_MAX : each.writers;
    });
    const std::size_t share = std::clamp<std::size_t>(ready_ / (2 * threads_), 1, kTurnPieces);
    std::vector<Open::Slot*> taken;
    while (taken.size() < share && open.taken < open.arrived) {
      taken.push_back(&open.slots[open.taken++]);
    }
    ready_ -= taken.size();
    ++open.writers;
    lock.unlock();

    const PollScope scope(poll);
    for (const Open::Slot* slot : taken) {
      if (slot != taken[0]) poll();
      open.target.write(slot->piece.parts, [&](std::byte* out) { supply_.fill(slot->piece, out); });
    }

    lock.lock();
    for (Open::Slot* slot : taken) slot->is_written = true;
    --open.writers;
    has_news_ = true;
    news_.notify_one();
    return true;
  }

  /// A turn of one of the pool's threads.
  bool help() {
    try {
      return !is_stopped_ && take_turn([this] {
        if (is_stopped_) throw Error(ErrorCode::cancelled, "the read has ended");
      });
    } catch (...) {
      const std::lock_guard lock(mutex_);
      if (!is_stopped_.exchange(true)) failure_ = std::current_exception();
      has_news_ = true;
      news_.notify_one();
      return false;
    }
  }

  /// Waits for the other threads if they are writing, and else for the storage.
  void wait() {
    std::unique_lock lock(mutex_);
    if (has_news_ || std::ranges::any_of(open_, &Open::writers)) {
      news_.wait_for(lock, kPollInterval, [&] { return has_news_; });
      return;
    }
    lock.unlock();
    for (const Open& open : open_) {
      if (open.arrived == open.slots.size()) continue;
      open.slots[open.arrived].piece.has_arrived(kPollInterval);
      return;
    }
  }

  void retire_written() {
    std::vector<Supply::Piece> written;
    std::vector<Target*> finished;
    std::unique_lock lock(mutex_);
    if (failure_) std::rethrow_exception(failure_);
    has_news_ = false;
    for (Open& open : open_) {
      for (; !open.slots.empty() && open.slots.front().is_written; open.slots.pop_front()) {
        written.push_back(std::move(open.slots.front().piece));
        --open.arrived;
        --open.taken;
      }
    }
    open_.remove_if([&](const Open& open) {
      const bool is_finished = open.is_all_cut && open.slots.empty();
      if (is_finished) finished.push_back(&open.target);
      return is_finished;
    });
    lock.unlock();

    unretired_ -= written.size();
    for (Supply::Piece& piece : written) supply_.retire(std::move(piece));
    if (finished.empty()) return;
    hooks_.check(finished);
    for (Target* target : finished) target->complete();
  }

  const ReadRequest& request_;
  Supply& supply_;
  const ReadingHooks& hooks_;
  const std::size_t threads_;
  std::size_t next_target_ = 0;
  bool is_all_prepared_ = false;
  std::size_t unretired_ = 0;

  std::mutex mutex_;
  std::list<Open> open_;
  std::size_t ready_ = 0;
  /// Whether a turn has ended since the calling thread last looked.
  bool has_news_ = false;
  std::condition_variable news_;
  std::atomic<bool> is_stopped_ = false;
  std::exception_ptr failure_;
  Pool::Job job_;  // Last, because its threads use the rest.
};

}  // namespace

void run_reading(const ReadRequest& request, Supply& supply, const Pool& pool,
                 const ReadingHooks& hooks) {
  Reading(request, supply, pool, hooks).run();
}

}  // namespace tensord
