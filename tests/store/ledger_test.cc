#include "store/os/ledger.h"

#include <future>
#include <random>

#include "store/base/fail.h"
#include "store/base/wait.h"
#include "store/os/heap_meter.h"
#include "tests/support/expect.h"
#include "tests/support/process.h"

namespace tensord::test {
namespace {

constexpr std::int64_t kMiB = 1 << 20;

/// Of its 1,600 MiB, segments must leave 160, requests 120, buffers 80 and decoders 20.
struct Machine {
  Reservation take(Expense kind, std::int64_t mebibytes) {
    return Reservation(kind, {mebibytes * kMiB}, ledger);
  }

  /// Lets the ledger reclaim `idle`, from its end.
  std::shared_ptr<void> offer(Expense kind, std::vector<Reservation>& idle) {
    return ledger.add({kind, [&idle](Amount wanted, bool is_trial) {
                         Amount freed;
                         auto first = idle.end();
                         while (first != idle.begin() && (wanted - freed).has_any()) {
                           freed += (--first)->amount();
                         }
                         if (!is_trial) idle.erase(first, idle.end());
                         return freed;
                       }});
  }

  std::atomic<std::uint64_t> available = 1000 * kMiB;
  Ledger ledger{[this] { return MemoryState{1600 * kMiB, available}; }};
};

}  // namespace

TEST_CASE("work that overlooks a refused allocation gets no other, and is not kept") {
  HeapMeter meter;
  meter.run([] {
    CHECK(HeapMeter::note_allocation(kMiB));
    CHECK_FALSE(HeapMeter::note_allocation(std::size_t{1} << 50));
    CHECK_FALSE(HeapMeter::note_allocation(kMiB));
  });
  CHECK_FAILS(meter.keep(), out_of_memory, "");
}

TEST_CASE_FIXTURE(Machine, "each kind leaves room for those that work needs next") {
  const Reservation segments = take(Expense::segments, 840);
  CHECK_FAILS(Reservation(Expense::segments, {1}, ledger), out_of_memory, "can spare 0 B");
  const Reservation index = take(Expense::indexes, 40);
  CHECK_FAILS(take(Expense::requests, 1), out_of_memory, "840 MiB for shared memory");
  CHECK(ledger.room(Expense::buffers) == 40 * kMiB);
  CHECK(ledger.room(Expense::decoders) == 100 * kMiB);
  CHECK_NOTHROW(Reservation(Expense::connections, {1024, 1}, ledger));
}

TEST_CASE_FIXTURE(Machine, "what is idle is reclaimed cheapest first, and only if that is enough") {
  std::vector<Reservation> segments;
  std::vector<Reservation> indexes;
  for (int i = 0; i < 4; ++i) {
    segments.push_back(take(Expense::segments, 100));
    indexes.push_back(take(Expense::indexes, 10));
  }
  const std::array offers{offer(Expense::indexes, indexes), offer(Expense::segments, segments)};
  const Reservation held = take(Expense::segments, 400);
  CHECK_FAILS(take(Expense::segments, 441), out_of_memory, "can spare 440 MiB");
  CHECK(segments.size() + indexes.size() == 8);
  const Reservation first = take(Expense::segments, 15);
  CHECK(indexes.size() == 2);
  CHECK(segments.size() == 4);
  const Reservation second = take(Expense::segments, 200);
  CHECK(indexes.empty());
  CHECK(segments.size() == 2);

  available = 850 * kMiB;
  ledger.state();
  ledger.relieve();
  CHECK(segments.empty());
}

TEST_CASE_FIXTURE(Machine, "memory that has been written is not counted twice") {
  Reservation segment = take(Expense::segments, 800);
  segment.note_written(500 * kMiB);
  available = 500 * kMiB;
  ledger.state();
  CHECK(ledger.room(Expense::segments) == 40 * kMiB);
  CHECK(ledger.budget() == 840 * kMiB);
}

TEST_CASE_FIXTURE(Machine, "short-lived needs are served in turn, and can be cancelled") {
  const Reservation segments = take(Expense::segments, 820);
  Reservation first = take(Expense::buffers, 70);
  std::atomic<bool> has_left = false;
  const auto wait_for = [&](std::int64_t mebibytes, std::uint64_t place) {
    auto served = std::async(std::launch::async, [&, mebibytes, place] {
      const Poll poll = [&] {
        if (has_left && place == 3) fail(ErrorCode::cancelled, "it has left");
      };
      const PollScope scope(poll);
      return take(Expense::buffers, mebibytes);
    });
    REQUIRE(eventually([&] { return ledger.state().waiting == place; }));
    return served;
  };
  auto large = wait_for(90, 1);
  auto small = wait_for(20, 2);  // It would fit, but would then keep the large one waiting.
  auto leaving = wait_for(20, 3);
  has_left = true;
  CHECK_FAILS(leaving.get(), cancelled, "it has left");
  first.release();
  first = large.get();
  CHECK(ledger.state().waiting == 1);
  first.release();
  CHECK(small.get().amount().bytes == 20 * kMiB);
}

TEST_CASE_FIXTURE(Machine, "threads that grow reservations at random never overdraw, nor stall") {
  const Reservation segments = take(Expense::segments, 780);
  std::atomic<std::int64_t> taken = 0;
  std::atomic<int> served = 0;
  at_once(6, [&](int seed) {
    std::mt19937 random(seed);
    for (int round = 0; round < 200; ++round) {
      Reservation own = take(Expense::requests, 0);
      const AtExit give_back([&] { taken -= own.amount().bytes; });
      try {
        for (int step = 0; step < 3; ++step) {
          const std::int64_t more = static_cast<std::int64_t>(1 + random() % 30) * kMiB;
          own.grow({more});
          require((taken += more) <= 100 * kMiB, "no more is lent than there is");
          std::this_thread::yield();
        }
        ++served;
      } catch (const Error& error) {
        require(error.code() == ErrorCode::out_of_memory, error.what());
      }
    }
  });
  CHECK(served > 200);
  CHECK(ledger.room(Expense::requests) == 100 * kMiB);
}

}  // namespace tensord::test
