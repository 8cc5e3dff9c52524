// The cache and the builder, on a fake source.

#include "store/cache/cache.h"

#include <future>
#include <list>
#include <random>

#include "store/cache/stream.h"
#include "tests/store/fake_source.h"
#include "tests/support/expect.h"
#include "tests/support/process.h"

namespace tensord::test {
namespace {

using Fake = std::shared_ptr<FakeSnapshot>;

/// With a ledger of its own, on a machine that has plenty.
Cache cache_of(std::uint64_t budget) {
  static std::list<Ledger> ledgers;
  ledgers.emplace_back([] { return MemoryState{1ULL << 40, 1ULL << 40}; }).set_budget(budget);
  return {ledgers.back(), [](HolderId) { return "a test"; }, nullptr};
}

bool is_right(const FakeSnapshot& snapshot, const Plan& plan, Bytes bytes) {
  for (std::int64_t i = 0; i < plan.elements; ++i) {
    if (bytes[i] != snapshot.byte_at(plan.number, *plan.flat_start() + i)) return false;
  }
  return true;
}

/// Acquires the results, and throws unless each is aligned and has the right bytes.
std::vector<Placement> get(Cache& cache, const Fake& snapshot, const std::vector<Request>& requests,
                           Use use = Use::batch, const Monitor& monitor = {}) {
  std::list<Plan> plans;
  std::vector<const Plan*> wanted;
  wanted.reserve(requests.size());
  for (const Request& request : requests) {
    wanted.push_back(&plans.emplace_back(make_plan(snapshot->index(), request)));
  }
  std::vector<Placement> placements = cache.acquire(snapshot, wanted, use, monitor);
  for (std::size_t i = 0; i < wanted.size(); ++i) {
    const auto& [segment, offset] = placements[i];
    const Mapping mapping(segment->file().get(), offset, wanted[i]->bytes(), Mapping::Access::read);
    require(offset % 64 == 0 && is_right(*snapshot, *wanted[i], mapping.bytes()), "it is right");
  }
  return placements;
}

std::string name_of(std::uint64_t number) { return "t" + std::to_string(number); }

}  // namespace

TEST_CASE("random gets, holds and evictions go as in a list of the recently used") {
  // Each tensor is a page, which with this budget is also a segment.
  constexpr std::size_t kRoom = 8;
  const std::uint64_t page = page_size();
  Cache cache = cache_of(kRoom * page);
  const std::array snapshots{std::make_shared<FakeSnapshot>("a", Shape(10, page)),
                             std::make_shared<FakeSnapshot>("b", Shape(10, page))};
  using Key = std::pair<std::size_t, std::size_t>;
  std::list<Key> cached;  // Least recently used first.
  std::map<Key, Fd> held;
  const auto is_free = [&](const Key& key) { return !held.contains(key); };
  std::mt19937 random(1);
  int refusals = 0;
  for (int step = 0; step < 4000; ++step) {
    const Key key{random() % 2, random() % 10};
    const Fake& snapshot = snapshots[key.first];
    const auto get_it = [&] { return get(cache, snapshot, {{name_of(key.second)}})[0]; };
    const unsigned action = random() % 20;
    INFO("step ", step);
    if (action == 0) {
      const auto freed = cached.remove_if(
          [&](const Key& each) { return each.first == key.first && is_free(each); });
      REQUIRE(cache.evict(snapshot->version()) == freed * page);
    } else if (action < 8) {
      held.erase(key);
    } else if (held.size() == kRoom && is_free(key)) {
      CHECK_FAILS(get_it(), out_of_memory, "is held (a test");
      ++refusals;
    } else {
      const bool is_hit = cached.remove(key) > 0;
      if (cached.size() == kRoom) cached.erase(std::ranges::find_if(cached, is_free));
      cached.push_back(key);
      const std::uint64_t before = snapshot->bytes_read;
      const Placement placement = get_it();
      REQUIRE(snapshot->bytes_read - before == (is_hit ? 0 : page));
      if (action < 13) held[key] = lend(placement.segment->file(), 1);
    }
    REQUIRE(cache.counts().bytes == cached.size() * page);
    REQUIRE(cache.census({}).held_bytes == held.size() * page);
  }
  CHECK(refusals > 10);
}

TEST_CASE(
    "threads whose reads fail at random get right bytes or the error, and leave nothing stuck") {
  std::mt19937 random(2);
  Shape sizes(60);
  for (std::int64_t& size : sizes) size = 2 + random() % 9000;
  const auto snapshot = std::make_shared<FakeSnapshot>("a", sizes);
  snapshot->neighbour_bytes = 4096;
  std::atomic<int> checks = 0;
  snapshot->before_completing = [&](const Poll&) {
    if (++checks % 7 == 0) fail(ErrorCode::io, "the disk failed");
  };
  Cache cache = cache_of(1 << 20);
  const auto work = [&](unsigned seed) {
    std::mt19937 own(seed);
    int served = 0;
    for (int round = 0; round < 200; ++round) {
      const auto use = static_cast<Use>(own() % 3);
      std::vector<Request> requests(use == Use::batch ? 1 + own() % 20 : 1);
      for (Request& request : requests) {
        const std::size_t number = own() % sizes.size();
        request.name = name_of(number);
        if (use != Use::run && own() % 3 == 0) request.slice = {Range{own() % sizes[number]}};
      }
      try {
        get(cache, snapshot, requests, use);
        ++served;
      } catch (const Error& error) {
        require(error.code() == ErrorCode::io, error.what());
      }
      if (own() % 5 == 0) cache.evict("");
    }
    return served;
  };
  std::array<std::future<int>, 4> workers;
  for (auto& worker : workers) worker = std::async(std::launch::async, work, random());
  for (auto& worker : workers) CHECK(worker.get() > 100);
  CHECK(checks > 70);
  cache.evict("");
  CHECK(cache.counts().bytes == 0);
}

TEST_CASE("a build that is under way is shared, overtaken by a small get, and taken over") {
  // With this budget, each tensor is a segment.
  Cache cache = cache_of(1 << 20);
  const auto snapshot = std::make_shared<FakeSnapshot>("a", Shape(3, 60'000));
  std::atomic<int> checks = 0;
  std::atomic<bool> may_go_on = false;
  std::atomic<bool> has_left = false;
  snapshot->before_completing = [&](const Poll& poll) {
    for (const bool is_first = ++checks == 1; is_first && !may_go_on;) poll();
  };
  const Monitor leaving{[&] {
    if (has_left) fail(ErrorCode::cancelled, "it has left");
  }};
  const std::vector<Request> all{{"t0"}, {"t1"}, {"t2"}};
  auto first = std::async(std::launch::async,
                          [&] { return get(cache, snapshot, all, Use::batch, leaving); });
  REQUIRE(eventually([&] { return checks == 1; }));

  get(cache, snapshot, {{"t2"}}, Use::lookup);
  auto second = std::async(std::launch::async, [&] { return get(cache, snapshot, all); });
  REQUIRE(eventually([&] { return cache.counts().hits == 4; }));
  SUBCASE("the first caller stays") {
    may_go_on = true;
    CHECK(first.get()[0].segment == second.get()[0].segment);
    CHECK(snapshot->bytes_read == 3 * 60'000);
  }
  SUBCASE("it leaves") {
    has_left = true;
    CHECK_FAILS(first.get(), cancelled, "it has left");
    CHECK(second.get().size() == 3);
    CHECK(snapshot->bytes_read == 4 * 60'000);
  }
}

TEST_CASE("only a run of gets builds neighbours, and no more of them than it has asked for") {
  Cache cache = cache_of(64 << 20);
  const auto snapshot = std::make_shared<FakeSnapshot>("a", Shape(1000, 64));
  snapshot->neighbour_bytes = 4096;
  for (int i = 0; i < 100; ++i) get(cache, snapshot, {{name_of(i)}}, Use::lookup);
  CHECK(cache.counts().segments == 100);
  cache.evict("");
  for (int i = 0; i < 100; ++i) get(cache, snapshot, {{name_of(i)}}, Use::run);
  CHECK(cache.counts().segments < 10);
  CHECK(snapshot->bytes_read <= (100 + 200) * 64);
}

TEST_CASE("a stream takes what is cached, and withholds its end until the read is checked") {
  Cache cache = cache_of(64 << 20);
  const auto snapshot = std::make_shared<FakeSnapshot>("a", Shape{100, 3 << 20, 0, 2 << 20});
  get(cache, snapshot, {{"t1"}});
  const std::vector<Plan> plans = make_plans(snapshot->index(), {});
  std::vector<std::byte> received;
  const auto run_stream = [&] {
    received.clear();
    stream(
        *snapshot, cache, whole_parts(plans), Use::batch, [] {},
        [&](const OwnedBytes& buffer) {
          received.insert(received.end(), buffer.bytes.begin(), buffer.bytes.end());
        });
  };
  run_stream();
  REQUIRE(received.size() == 100 + (5 << 20));
  CHECK(snapshot->bytes_read == received.size());  // t1 was read once, for the cache.
  Bytes rest = received;
  for (const Plan& plan : plans) {
    CHECK(is_right(*snapshot, plan, rest));
    rest = rest.subspan(plan.bytes());
  }

  int checks = 0;
  snapshot->before_completing = [&](const Poll&) {
    if (++checks == 2) fail(ErrorCode::changed, "it changed");
  };
  CHECK_FAILS(run_stream(), changed, "it changed");
  CHECK(received.size() < 100 + (5 << 20));
}

}  // namespace tensord::test
