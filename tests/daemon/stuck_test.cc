// Callers that leave, stall or sit idle must cost the daemon and its other callers nothing.
#include <fmt/core.h>

#include <thread>

#include "proto/messages.h"
#include "tests/daemon/raw_client.h"
#include "tests/daemon/served.h"
#include "tests/support/faulty_mount.h"
#include "tests/support/grid.h"

namespace tensord::test {
namespace {

using namespace std::chrono_literals;

CallOptions within(std::chrono::milliseconds time) {
  return {.deadline = std::chrono::steady_clock::now() + time};
}

/// The calls that are under way, by the connections that they keep.
bool is_deserted(const Daemon& daemon) {
  return daemon.stat("ledger_connections_descriptors") == 1;
}

/// How often the process's threads have gone to sleep.
std::uint64_t sleeps_of(pid_t pid) {
  std::uint64_t count = 0;
  for (const auto& task : std::filesystem::directory_iterator(fmt::format("/proc/{}/task", pid))) {
    try {
      count += memory_of(pid, "voluntary_ctxt_switches",
                         fmt::format("task/{}/status", task.path().filename().native())) >>
               10;
    } catch (const std::exception&) {
      // The thread has ended.
    }
  }
  return count;
}

}  // namespace

TEST_CASE("a forked child keeps no call of its parent's going" * doctest::skip(lacks_fuse())) {
  const FaultyMount faulty;
  write_sample(faulty.disk / "model", vectors(4, 4 * kMiB));
  const Daemon daemon({faulty.mount.path()});
  const Checkpoint checkpoint = daemon.connect().open("model");
  const Process child([] { pause(); });
  faulty.set("hang");
  CHECK_FAILS(checkpoint.load({}, {.call = within(300ms)}), deadline_exceeded, "deadline");
  CHECK(eventually([&] { return daemon.stat("cached_bytes") == 0; }));
  faulty.let_go();
  CHECK(eventually([&] { return is_deserted(daemon); }));
  CHECK(daemon.stat("held_bytes") == 0);
}

TEST_CASE("a load that is stuck on a mount loses its room when its caller goes" *
          doctest::skip(lacks_fuse())) {
  const FaultyMount faulty;
  // Compressed data is read on the call's own thread, which then cannot notice anything.
  write_grid_npz(faulty.disk / "stuck", 4096, 4096);
  const TempDir sound;
  write_sample(sound / "model", vectors(8, 4 * kMiB));
  const Daemon daemon({sound.path(), faulty.mount.path(), "--cache-size", "100MiB"},
                      {.grpc = true});
  for (const std::string& endpoint : {daemon.local(), daemon.remote()}) {
    const Checkpoint stuck = Client::connect(endpoint).open("stuck");
    faulty.set("hang");
    if (endpoint == daemon.local()) {
      CHECK_FAILS(stuck.load({}, {.call = within(500ms)}), deadline_exceeded, "deadline");
    } else {
      CHECK_FAILS(stuck.warm({}, {}, within(500ms)), deadline_exceeded, "deadline");
    }
    CHECK(std::filesystem::exists(faulty.disk / "hanging"));
    CHECK(eventually([&] { return daemon.stat("cached_bytes") == 0; }));
    CHECK(are_samples(daemon.connect().open("model").load()));
    daemon.ctl({"evict"});
  }
  faulty.let_go();
  get_grid_rows(daemon.connect().open("stuck"), 5, 100);
}

TEST_CASE("a warm whose progress is not read goes on for the others" *
          doctest::skip(lacks_fuse())) {
  const FaultyMount faulty;
  write_sample(faulty.disk / "model", vectors(4, 4 * kMiB));
  const Daemon daemon({faulty.mount.path()});
  v1::FetchRequest request;
  request.set_checkpoint("model");
  request.mutable_filter();
  RawClient stopped(daemon.socket());
  // Replies that nobody reads have all but filled the socket.
  for (int i = 0; i < 265; ++i) stopped.send({Frame::Kind::call, std::uint8_t(Method::ping)});
  faulty.set("hang");
  stopped.send({Frame::Kind::call, std::uint8_t(Method::warm), request.SerializeAsString()});
  REQUIRE(eventually([&] { return daemon.stat("cached_bytes") > 0; }));
  std::this_thread::sleep_for(2s);
  faulty.let_go();
  CHECK(are_samples(daemon.connect().open("model").load({}, {.call = within(20s)})));
  CHECK(daemon.stat("decoded_bytes_total") == 32 * kMiB);
}

TEST_CASE("a call that has timed out ends, whatever loop it is in") {
  const Served served;
  const auto ends = [&](const std::string& name,
                        const std::function<void(const Checkpoint&)>& ask) {
    CHECK_FAILS(ask(served.open(name)), deadline_exceeded, "deadline");
    CHECK(eventually([&] { return is_deserted(served.daemon); }, 5s));
  };
  SUBCASE("matching patterns") {
    write_sparse(served.root / "many", vectors(kIsSanitised ? 100'000 : 500'000, 8));
    Filter filter;
    for (int i = 0; i < 1024; ++i) filter.include.push_back(fmt::format("*?*?*x{}*", i));
    ends("many", [&](const Checkpoint& many) { many.load(filter, {.call = within(200ms)}); });
  }
  SUBCASE("waiting for libhdf5") {
    if (lacks_fuse()) return;
    const FaultyMount faulty;
    write_grid_hdf5(faulty.disk / "grid", 4096, 4096, {4096, 4096});
    const Daemon daemon({faulty.mount.path()});
    {
      const Checkpoint grid = daemon.connect().open("grid");
      faulty.set("hang");
      CHECK_FAILS(get_grid_rows(grid, 0, 1, within(300ms)), deadline_exceeded, "deadline");
    }
    CHECK(eventually([&] { return is_deserted(daemon); }, 5s));
    faulty.let_go();
  }
}

TEST_CASE("checkpoints that are open over gRPC have no threads, and wake none" *
          doctest::skip(!kHasGrpc)) {
  const Served served(vectors(1, 8), {}, {.grpc = true});
  const Client client = Client::connect(served.daemon.remote());
  std::vector<Checkpoint> open;
  open.reserve(1000);
  for (int i = 0; i < 1000; ++i) open.push_back(client.open("model"));
  const pid_t pid = served.daemon.pid();
  CHECK(eventually([&] { return memory_of(pid, "Threads") >> 10 < 30; }));
  const std::uint64_t before = sleeps_of(pid);
  std::this_thread::sleep_for(1s);
  CHECK(sleeps_of(pid) < before + 500);
  CHECK(mappings_of(pid, "tensord-version") == 1000);
  open.clear();
  CHECK(eventually([&] { return mappings_of(pid, "tensord-version") == 0; }));
}

}  // namespace tensord::test
