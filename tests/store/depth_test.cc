// How deep the reading goes, on models of storage with a clock of their own.

#include "store/source/depth.h"

#include <deque>

#include "tests/support/expect.h"

namespace tensord::test {
namespace {

using namespace std::chrono_literals;

constexpr std::uint64_t kRead = 32 << 20;

struct Storage {
  /// Bytes a second, for one read and for all together.
  double stream_rate;
  double total_rate;
  std::chrono::microseconds delay;
};

struct Outcome {
  std::size_t most_reads = 0;
  /// Over the second half of the reads.
  double rate = 0;
  std::uint64_t depth = 0;
};

Outcome simulate(const Storage& storage, bool is_backlogged = true) {
  constexpr int kReads = 200;
  const auto after = [](Depth::Clock::time_point start, double rate) {
    return start + std::chrono::nanoseconds(static_cast<std::int64_t>(kRead / rate * 1e9));
  };
  Depth depth(kRead, 8 * kRead);
  if (storage.delay >= 1ms) depth.allow_parallel();
  Outcome outcome;
  Depth::Clock::time_point now(1s);
  Depth::Clock::time_point link_free;
  Depth::Clock::time_point halfway;
  std::deque<std::pair<Depth::Clock::time_point, Depth::Clock::time_point>> reads;
  for (int done = 1; done <= kReads; ++done) {
    while (depth.admits(reads.size(), reads.size() * kRead)) {
      link_free = after(std::max(link_free, now), storage.total_rate);
      reads.emplace_back(now, std::max(link_free, after(now + storage.delay, storage.stream_rate)));
    }
    outcome.most_reads = std::max(outcome.most_reads, reads.size());
    now = reads.front().second;
    depth.note_read(kRead, reads.front().first, now, is_backlogged);
    reads.pop_front();
    if (done == kReads / 2) halfway = now;
  }
  outcome.rate = 0.5 * kReads * kRead / std::chrono::duration<double>(now - halfway).count();
  outcome.depth = depth.bytes();
  return outcome;
}

}  // namespace

TEST_CASE("a hard disk never gets two reads at once") {
  CHECK(simulate({250e6, 250e6, 100us}).most_reads == 1);
}

TEST_CASE("an object store and an array get as many reads as fill them") {
  CHECK(simulate({80e6, 600e6, 40ms}).rate > 0.9 * 8 * kRead / (kRead / 80e6 + 0.04));
  CHECK(simulate({3e9, 12e9, 80us}).rate > 0.9 * 12e9);
}

TEST_CASE("depth stops growing once it gains nothing, and none is added for slow readers") {
  // Fast storage starts at two reads, and keeps the one doubling that it tries.
  CHECK(simulate({1.2e9, 1.25e9, 1ms}).depth <= 4 * kRead);
  CHECK(simulate({80e6, 600e6, 40ms}, /*is_backlogged=*/false).depth == kRead);
}

}  // namespace tensord::test
