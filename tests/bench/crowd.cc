// How a daemon bears a crowd: tensord-crowd busy, idle or adopt. It prints each figure on a
// line, after its name and a tab.
#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <thread>

#include "tests/bench/measure.h"
#include "tests/support/daemon.h"

namespace tensord::test {
namespace {

using namespace std::chrono_literals;

std::string name_of(int number) { return fmt::format("t{}", number); }

/// A batch of one gets a segment of its own.
Tensor get_alone(const Checkpoint& checkpoint, int number) {
  return checkpoint.get_many(std::vector<Request>{{name_of(number)}})[0];
}

/// The slowest of five seconds of warm gets, while another process repeats `disturb`.
double slowest_get(const Daemon& daemon, const std::function<void(const Client&)>& disturb) {
  const Checkpoint checkpoint = daemon.connect().open("held");
  Process other([&] {
    const Client client = daemon.connect();
    while (true) disturb(client);
  });
  double slowest = 0;
  for (const Stopwatch all; all.seconds() < 5;) {
    const Stopwatch one;
    checkpoint.get("t7");
    slowest = std::max(slowest, one.seconds());
  }
  require(other.is_running(), "the other process goes on");
  return slowest;
}

/// Each of 200 processes holds each of 8,000 segments, which leave room for only 16 more.
void busy() {
  constexpr int kSegments = 8000;
  const TempDir root;
  write_sample(root / "held", vectors(kSegments, 2048));
  write_sample(root / "other", vectors(64, 2048));
  const Daemon daemon({root.path(), "--cache-size", std::to_string((kSegments + 16) * 4096)});
  const Checkpoint held = daemon.connect().open("held");
  for (int i = 0; i < kSegments; ++i) get_alone(held, i);
  const Baton baton;
  std::vector<Process> holders;
  for (int i = 0; i < 200; ++i) {
    holders.emplace_back([&] {
      const std::vector<Tensor> tensors = held.load();
      baton.pass();
      pause();
    });
    baton.take();
  }
  require(daemon.stat("held_bytes") == kSegments * 4096, "all are held");

  const auto report = [&](const char* name, const std::function<void(const Client&)>& disturb) {
    fmt::print("{}\t{}\n", name, slowest_get(daemon, disturb));
  };
  report("other warm gets", [](const Client& client) { client.open("held").get("t8"); });
  report("scrapes", [](const Client& client) { client.stats(); });
  report("refusals", [](const Client& client) {
    try {
      client.open("other").load();
      require(false, "the load is refused");
    } catch (const Error& error) {
      require(error.code() == ErrorCode::out_of_memory, error.what());
    }
  });
  report("evictions", [&](const Client& client) {
    const Checkpoint other = client.open("other");
    for (int i = 0; i < 64; ++i) get_alone(other, i);
  });
  require(daemon.stat("evictions_total") > 1000, "there were evictions");
}

/// The percentage of a core that a daemon takes, with 1,000 checkpoints open and a tensor of each.
void idle() {
  constexpr int kFiles = 1000;
  const TempDir root;
  for (int i = 0; i < kFiles; ++i) write_sample(root / name_of(i), vectors(1, 8));
  for (const bool is_local : {true, false}) {
    const Daemon daemon({root.path()}, {.grpc = true});
    const Client client = Client::connect(is_local ? daemon.local() : daemon.remote());
    std::vector<std::pair<Checkpoint, Tensor>> open;
    for (int i = 0; i < kFiles; ++i) {
      const Checkpoint checkpoint = client.open(name_of(i));
      open.emplace_back(checkpoint, checkpoint.get("t0"));
    }
    std::this_thread::sleep_for(3s);
    const auto before = processor_time_of(daemon.pid());
    std::this_thread::sleep_for(10s);
    fmt::print("{}\t{}\n", is_local ? "local" : "over gRPC",
               100.0 * (processor_time_of(daemon.pid()) - before) / 10s);
  }
}

/// The seconds from the start of a daemon that has 5,000 segments to adopt, to its first answer.
void adopt() {
  constexpr int kSegments = 5000;
  const TempDir root;
  write_sample(root / "model", vectors(kSegments, 64 << 10));
  const Keeper keeper;
  Daemon daemon({root.path(), "--keeper", keeper.socket()});
  const Checkpoint checkpoint = daemon.connect().open("model");
  std::vector<Tensor> held;
  held.reserve(kSegments);
  for (int i = 0; i < kSegments; ++i) held.push_back(get_alone(checkpoint, i));
  std::array<double, 5> times{};
  for (double& time : times) {
    daemon.stop(SIGKILL);
    const Stopwatch watch;
    daemon.start();
    checkpoint.get("t7");
    time = watch.seconds();
    require(daemon.stat("adoptions_total") == kSegments && daemon.stat("misses_total") == 0,
            "all are adopted");
  }
  std::ranges::sort(times);
  fmt::print("5,000 segments\t{}\n", times[times.size() / 2]);
}

}  // namespace
}  // namespace tensord::test

int main(int argc, char** argv) {
  try {
    using namespace tensord::test;
    const std::map<std::string, void (*)()> jobs{{"busy", busy}, {"idle", idle}, {"adopt", adopt}};
    jobs.at(argc > 1 ? argv[1] : "")();
  } catch (const std::exception& error) {
    fmt::print(stderr, "tensord-crowd: {}\n", error.what());
    return 1;
  }
  return 0;
}
