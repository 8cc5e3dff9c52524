#include "store/cache/build.h"

#include <algorithm>
#include <deque>
#include <exception>
#include <list>
#include <optional>
#include <system_error>
#include <thread>

#include "store/base/fail.h"
#include "store/base/wait.h"
#include "store/os/machine.h"
#include "store/plan/pieces.h"

namespace tensord {
namespace {

/// How far the reading may run ahead of the decoding, in pieces: several segments' worth.
constexpr std::size_t kLead = 256;

/// Threads that are helping some build. All builds together get one for each further core.
std::atomic<unsigned> busy_helpers = 0;

/// A segment under way.
struct Job {
  Job(Segment& target, std::unique_ptr<Order> taken) : segment(target), order(std::move(taken)) {}

  Segment& segment;
  std::unique_ptr<Order> order;
  std::vector<Part> parts;
  std::optional<SegmentWriter> writer;
  /// Its unwritten pieces, and one more until the reader has queued the last.
  std::atomic<std::size_t> unfinished = 1;
  /// The threads at work on it. The builder's lock guards this.
  std::size_t writers = 0;
};

struct Task {
  Job* job;
  std::vector<Part> parts;
};

class Builder {
 public:
  Builder(std::span<const std::shared_ptr<Segment>> segments, const Watch& watch)
      : segments_(segments), watch_(watch) {
    for (const auto& segment : segments) total_ += segment->size();
  }

  void run() {
    guarded([&] {
      for (const auto& segment : segments_) {
        if (auto order = segment->take_order())
          read(jobs_.emplace_back(*segment, std::move(order)));
      }
      end_queue();
      while (work_once(false, poll_)) continue;
      std::unique_lock lock(mutex_);
      wait_polling(changed_, lock, poll_, [&] { return working_ == 0; });
    });
    helpers_.clear();
    if (!error_) return;
    for (Job& job : jobs_) {
      if (job.segment.state() == Segment::State::ready) continue;
      job.order->snapshot->release(job.parts);
      job.segment.abandon();
    }
    for (const auto& segment : segments_) {
      if (segment->take_order()) segment->abandon();
    }
    std::rethrow_exception(error_);
  }

 private:
  void read(Job& job) {
    const Order& order = *job.order;
    job.parts.reserve(order.plans.size());
    for (std::size_t i = 0; i < order.plans.size(); ++i) {
      job.parts.push_back({&order.plans[i], 0, order.plans[i].elements, order.offsets[i]});
    }
    if (order.reads_ahead) order.snapshot->read_around(job.parts, poll_);
    job.writer.emplace(job.segment.size());
    Pieces pieces(job.parts, order.snapshot->grain().piece);
    for (std::vector<Part> piece; !(piece = pieces.next()).empty();) {
      poll_();
      if (total_ > order.snapshot->grain().piece * (helpers_.size() + 1)) add_helper();
      order.snapshot->prefetch(piece, poll_);
      ++job.unfinished;
      if (enqueue({&job, std::move(piece)}) > (helpers_.empty() ? 0 : kLead))
        work_once(false, poll_);
    }
    finish_piece(job);
  }

  void add_helper() {
    static const unsigned most = usable_cores() - 1;
    if (busy_helpers++ < most) {
      try {
        helpers_.emplace_back([this] {
          guarded([&] {
            while (work_once(true, check_stopped_)) continue;
          });
          --busy_helpers;
        });
        return;
      } catch (const std::system_error&) {
        // At the limit on threads, the caller does the work.
      }
    }
    --busy_helpers;
  }

  std::size_t enqueue(Task task) {
    const std::lock_guard lock(mutex_);
    queue_.push_back(std::move(task));
    changed_.notify_one();
    return queue_.size();
  }

  void end_queue() {
    const std::lock_guard lock(mutex_);
    queue_ended_ = true;
    changed_.notify_all();
  }

  /// Writes to one memory file take turns, so threads keep to different segments if they can, and a
  /// long segment is not left for the end.
  std::deque<Task>::iterator choose_task() {
    constexpr std::size_t kLongJob = 40;
    return std::ranges::min_element(queue_, {}, [](const Task& task) {
      return std::pair(task.job->writers, task.job->unfinished < kLongJob);
    });
  }

  /// Returns false if there was no task.
  bool work_once(bool wait, const Poll& poll) {
    std::unique_lock lock(mutex_);
    if (wait) changed_.wait(lock, [&] { return !queue_.empty() || queue_ended_; });
    if (queue_.empty()) return false;
    const auto next = choose_task();
    const Task task = std::move(*next);
    queue_.erase(next);
    ++task.job->writers;
    ++working_;
    lock.unlock();
    const AtExit done([&] {
      lock.lock();
      --task.job->writers;
      if (--working_ == 0 && queue_ended_) changed_.notify_all();
    });

    poll();
    task.job->writer->write(task.parts, [&](std::byte* out) {
      task.job->order->snapshot->read(task.parts, out, poll);
    });
    done_ += end_offset(task.parts) - task.parts[0].offset;
    finish_piece(*task.job);
    return true;
  }

  static void finish_piece(Job& job) {
    if (--job.unfinished > 0) return;
    job.order->snapshot->release(job.parts);
    job.order->snapshot->check(job.parts, Ask::server);
    job.writer->publish(job.segment);
  }

  /// Keeps the first failure of any thread, and stops the others.
  template <typename Work>
  void guarded(const Work& work) {
    try {
      work();
    } catch (...) {
      const std::lock_guard lock(mutex_);
      if (!stopped_.exchange(true)) error_ = std::current_exception();
      queue_.clear();
      queue_ended_ = true;
      changed_.notify_all();
    }
  }

  const std::span<const std::shared_ptr<Segment>> segments_;
  const Watch& watch_;
  std::uint64_t total_ = 0;
  std::atomic<std::uint64_t> done_ = 0;
  std::atomic<bool> stopped_ = false;

  const Poll check_stopped_ = [this] {
    if (stopped_) fail(ErrorCode::cancelled, "another thread failed");
  };
  const Poll poll_ = [this] {
    check_stopped_();
    watch_.poll();
    if (watch_.progress) watch_.progress(done_, total_);
  };

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Task> queue_;
  bool queue_ended_ = false;
  std::size_t working_ = 0;
  std::exception_ptr error_;

  std::list<Job> jobs_;
  std::vector<std::jthread> helpers_;
};

}  // namespace

void build(std::span<const std::shared_ptr<Segment>> segments, const Watch& watch) {
  if (!segments.empty()) Builder(segments, watch).run();
}

}  // namespace tensord
