// Reserves from the ledger what a piece of work takes from the heap, as it takes it.
//
// How much a parser will allocate is known only to the parser, and changes with every format. So
// the daemon's operator new tells the thread's meter (server/heap.cc). In a program that leaves the
// operator alone, as a worker with an embedded store does, a meter counts nothing.
#pragma once

#include <atomic>
#include <exception>
#include <mutex>

#include "store/base/wait.h"
#include "store/os/ledger.h"

namespace tensord {

/// A large allocation is reserved before it is made. Small ones are added up, and reserved at the
/// next large one or the thread's next poll. So metered work may wait or fail in those two places,
/// and must be in neither while it holds a lock of the store's, or is inside gRPC.
///
/// A refusal is final, since a library may overlook one: simdjson checks only the last of the
/// buffers that it allocates, and would write to an earlier one that it did not get.
class HeapMeter {
 public:
  /// Has this thread's allocations go to `meter`, or to none.
  class Scope {
   public:
    explicit Scope(HeapMeter* meter);
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

   private:
    HeapMeter* const outer_;
    const Poll poll_;
    const PollScope polling_{poll_};
  };

  HeapMeter() = default;
  HeapMeter(const HeapMeter&) = delete;
  HeapMeter& operator=(const HeapMeter&) = delete;
  ~HeapMeter();

  /// Returns work(). If the ledger has refused it, that is the error, whatever the work made of it.
  template <typename Work>
  auto run(const Work& work) {
    try {
      const Scope scope(this);
      return work();
    } catch (const std::exception&) {
      rethrow_refusal();
      throw;
    }
  }

  /// Reserves for memory that the meter will not see.
  void add(std::uint64_t bytes);

  /// What the work has allocated and not freed, for an index that keeps it.
  Reservation keep();

  /// The calling thread's, or null.
  static HeapMeter* current();

  /// For operator new and delete, of memory that is yet to be touched. False if it is refused.
  static bool note_allocation(std::size_t bytes) noexcept;
  static void note_release(std::size_t bytes) noexcept;

 private:
  void settle(std::int64_t allowance);
  void rethrow_refusal();

  std::atomic<std::int64_t> used_ = 0;
  std::mutex mutex_;
  Reservation reservation_{Expense::requests};
  std::atomic<std::int64_t> reserved_ = 0;
  std::int64_t peak_ = 0;
  std::exception_ptr refusal_;
  std::atomic<bool> is_refused_ = false;
};

/// Has the allocator give back to the kernel what `freed` bytes have left empty, if they are many.
void return_freed_memory(std::int64_t freed);

}  // namespace tensord
