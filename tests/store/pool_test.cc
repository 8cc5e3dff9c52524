#include "store/os/pool.h"

#include <atomic>
#include <thread>

#include "tests/support/expect.h"
#include "tests/support/process.h"

namespace tensord::test {

using namespace std::chrono_literals;

TEST_CASE("jobs that never run out of work get turns in rotation") {
  const Pool pool(1);
  std::string turns;
  std::atomic<bool> is_done = false;
  const auto turn_of = [&](char name) {
    return [&, name] {
      if (name == 'b' || !turns.empty()) turns += name;
      is_done = turns.size() >= 6;
      return !is_done;
    };
  };
  {
    Pool::Job first(pool, turn_of('a'));
    Pool::Job second(pool, turn_of('b'));
    first.offer(1);
    second.offer(1);
    REQUIRE(eventually([&] { return is_done.load(); }));
  }
  CHECK(turns.substr(0, 6) == "bababa");
}

TEST_CASE("a job that hangs takes the pool's threads once, and others get new ones") {
  const Pool pool(3);
  std::atomic<int> hung = 0;
  std::atomic<int> helping = 0;
  std::atomic<bool> is_over = false;
  const auto stay = [&](std::atomic<int>& count) {
    return [&] {
      ++count;
      is_over.wait(false);
      return false;
    };
  };
  Pool::Job stuck(pool, stay(hung));
  Pool::Job other(pool, stay(helping));
  stuck.offer(100);
  CHECK(eventually([&] { return hung == 3; }));
  CHECK(eventually([&] {
    stuck.offer(100);
    other.offer(100);
    return helping == 3;
  }));
  CHECK(hung == 3);
  is_over = true;
  is_over.notify_all();
}

}  // namespace tensord::test
