// Heavy but fair use of a daemon that has a real limit on its memory or its descriptors.
#include <fmt/core.h>
#include <netinet/in.h>
#include <sys/mman.h>

#include <atomic>
#include <thread>

#include "proto/address.h"
#include "tests/daemon/served.h"
#include "tests/support/grid.h"
#include "tests/support/memory_group.h"

namespace tensord::test {
namespace {

/// A daemon with the default budget, in a cgroup of 1 GiB. Its "model" has 50 tensors of 4 MiB.
struct Confined {
  explicit Confined(Words flags = {})
      : served(vectors(50, 2 * kMiB), std::move(flags),
               {.grpc = true, .prepare = [this] { group.enter(); }}) {
    write_sparse(served.root / "ballast", vectors(200, 2 * kMiB));
  }

  ~Confined() {
    CHECK(served.daemon.is_running());
    CHECK(group.kills() == 0);
  }

  /// Fills the cache with tensors that this process holds.
  void hold(int mebibytes) {
    std::vector<Request> requests(mebibytes / 4);
    for (std::size_t i = 0; i < requests.size(); ++i) requests[i].name = fmt::format("t{}", i);
    held = served.open("ballast").get_many(requests);
  }

  std::uint64_t stat(const std::string& name) const { return served.daemon.stat(name); }

  const MemoryGroup group{1024 * kMiB};
  Served served;
  std::vector<Tensor> held;
};

bool lacks_cgroup() {
  static const std::string obstacle = MemoryGroup::obstacle();
  if (!obstacle.empty()) MESSAGE("skipped, for lack of a memory cgroup: ", obstacle);
  return !obstacle.empty();
}

/// Private memory of the calling process.
void occupy(std::uint64_t bytes) {
  require(mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE,
               -1, 0) != MAP_FAILED,
          "there is memory");
}

}  // namespace

TEST_CASE("with the cache full, many remote gets at once are all served") {
  if (lacks_cgroup()) return;
  Confined confined;
  confined.hold(800);
  // That leaves room for the buffers of only a few.
  confined.group.set_limit(880 * kMiB);
  at_once(50, [&](int i) {
    const Checkpoint checkpoint = Client::connect(confined.served.daemon.remote()).open("model");
    require(is_sample(checkpoint.get(fmt::format("t{}", i))), "it is right");
  });
  CHECK(confined.stat("ledger_refusals_total") == 0);
}

TEST_CASE("idle indexes make way for new ones, and the ledger comes to what the cgroup charges") {
  if (lacks_cgroup()) return;
  Confined confined;
  confined.hold(600);
  write_sparse(confined.served.root / "0", vectors(300'000, 8));
  for (int i = 1; i <= 16; ++i) {
    const std::string name = std::to_string(i);
    std::filesystem::copy(confined.served.root / "0", confined.served.root / name);
    CHECK(confined.served.open(name).get("t299999").size() == 8);
  }
  CHECK(confined.stat("checkpoints") < 8);
  CHECK(confined.stat("ledger_indexes_bytes") > 40 * kMiB);
  CHECK(confined.stat("ledger_segments_bytes") == confined.stat("cached_bytes"));
  CHECK(confined.stat("ledger_other_bytes") < 32 * kMiB);
  CHECK(static_cast<double>(confined.stat("ledger_total_bytes")) ==
        doctest::Approx(static_cast<double>(confined.group.charged())).epsilon(0.05));
}

TEST_CASE("an index that does not fit is refused, and opens once there is room") {
  if (lacks_cgroup()) return;
  Confined confined;
  write_sparse(confined.served.root / "million", vectors(1'000'000, 8));
  confined.hold(700);
  for (const std::string& words : Words{"the machine can spare", "700 MiB for shared memory",
                                        fmt::format("pid {}", getpid())}) {
    CHECK_FAILS(confined.served.open("million"), out_of_memory, words);
  }
  confined.held.clear();
  CHECK(confined.served.open("million").get("t999999").size() == 8);
}

TEST_CASE("with the cache full, slices of a deflated, transposed array are served") {
  if (lacks_cgroup()) return;
  Confined confined;
  write_grid_npz(confined.served.root / "0", 8192, 4096);
  for (const char* copy : {"1", "2", "3"}) {
    std::filesystem::copy(confined.served.root / "0", confined.served.root / copy);
  }
  confined.hold(700);
  at_once(4, [&](int i) { get_grid_rows(confined.served.open(std::to_string(i)), 999 * i, 256); });
}

TEST_CASE("with the cache full, many gets of compressed HDF5 are all served") {
  if (lacks_cgroup()) return;
  Confined confined;
  write_grid_hdf5(confined.served.root / "grid", 8192, 4096, {1024, 1024});
  confined.hold(700);
  const Checkpoint checkpoint = Client::connect(confined.served.daemon.remote()).open("grid");
  at_once(32, [&](int i) { get_grid_rows(checkpoint, 256 * i, 256); });
}

TEST_CASE("small shards, one at a time, stop before a worker in the same cgroup is killed") {
  if (lacks_cgroup()) return;
  Confined confined;
  CHECK(Process([&] {
          confined.group.enter();
          occupy(600 * kMiB);
          const Checkpoint checkpoint = confined.served.open("ballast");
          std::vector<Tensor> kept;
          try {
            for (int i = 0; i < 400; ++i) {
              kept.push_back(
                  checkpoint.get(fmt::format("t{}", i / 2), {.shard = Shard{0, i % 2, 2}}));
            }
          } catch (const Error& error) {
            require(error.code() == ErrorCode::out_of_memory, error.what());
          }
          require(kept.size() > 100 && kept.size() < 200, "they take what is free, and no more");
        }).wait() == 0);
}

TEST_CASE("the budget follows the limit and its use, and a preload waits for room") {
  if (lacks_cgroup()) return;
  Confined confined({"--preload", "model:f32"});
  confined.hold(720);
  confined.served.daemon.stop();
  confined.served.daemon.start();
  CHECK_SAYS(confined.served.daemon.log(), "until memory is free");
  CHECK(confined.stat("budget_bytes") < 210 * kMiB);
  CHECK(is_sample(confined.served.open().get("t0", {.dtype = DType::f32})));

  confined.held.clear();
  CHECK(eventually([&] { return confined.stat("cached_bytes") == 400 * kMiB; }));
  CHECK(confined.stat("budget_bytes") == 1024 * kMiB / 5 * 4);
  confined.group.set_limit(450 * kMiB);
  CHECK(eventually([&] { return confined.stat("cached_bytes") <= 360 * kMiB; }));
  CHECK(confined.stat("budget_bytes") == 360 * kMiB);
}

TEST_CASE("a worker that opens checkpoints without end leaves descriptors for others") {
  const Served served(vectors(1, 8), {}, {.grpc = true, .prepare = [] { limit_descriptors(256); }});
  for (int i = 0; i < 256; ++i) write_sample(served.root / std::to_string(i), served.tensors);
  const Client client = served.daemon.connect();
  std::vector<Checkpoint> open;
  const auto open_all = [&] {
    for (int i = 0; i < 256; ++i) open.push_back(client.open(std::to_string(i)));
  };
  CHECK_FAILS(open_all(), limit, fmt::format("for open checkpoints (pid {}", getpid()));
  CHECK(open.size() > 64);
  CHECK(served.daemon.ctl({"evict"}).code == 0);
  CHECK(served.daemon.stat("ledger_total_descriptors") <= 256);

  open.clear();
  CHECK(is_sample(served.open().get("t0")));
  CHECK(is_sample(Client::connect(served.daemon.remote()).open("255").get("t0")));
}

TEST_CASE("gRPC accepts again after a crowd of connections" * doctest::skip(!kHasGrpc)) {
  const Served served(vectors(1, 8), {}, {.grpc = true, .prepare = [] { limit_descriptors(128); }});
  const Client early = served.daemon.connect();
  early.stats();
  const sockaddr_in address{
      AF_INET, htons(HostPort::parse(served.daemon.address()).port), {htonl(INADDR_LOOPBACK)}, {}};
  std::vector<Fd> crowd(200);
  for (Fd& each : crowd) {
    each = Fd(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0), "cannot create a socket");
    REQUIRE(connect(each.get(), reinterpret_cast<const sockaddr*>(&address), sizeof(address)) == 0);
  }
  CHECK(eventually([&] { return served.daemon.log().find("refused a") != std::string::npos; }));
  CHECK(!early.stats().empty());
  crowd.clear();
  const Client late =
      Client::connect({.endpoint = served.daemon.remote(), .wait = std::chrono::seconds(20)});
  CHECK(eventually([&] { return descriptors_of(served.daemon.pid()) < 32; }));
  CHECK(is_sample(late.open("model").get("t0")));
}

TEST_CASE("rows come in the reply, and cost the cache nothing") {
  const Served served({{"table", DType::bf16, {10'000, 64}}, {"w", DType::bf16, {1024, 1024}}}, {},
                      {.prepare = [] { limit_descriptors(256); }});
  const Checkpoint checkpoint = served.open();
  checkpoint.get("w");
  const std::string table = sample_bytes(served.tensors[0]);
  std::vector<Tensor> rows;
  for (std::int64_t row = 0; row < 10'000; ++row) {
    rows.push_back(checkpoint.get("table", {.slice = {row}}));
    require(bytes_of(rows.back()) == table.substr(128 * row, 128), "the row is right");
  }
  const std::vector<Request> some{{"table", DType::f32, {Range{0, 3}}}, {"w", {}, {Range{0, 2}}}};
  CHECK(are_samples(checkpoint.get_many(some)));
  CHECK(served.daemon.stat("segments") == 1);
  CHECK(served.daemon.stat("held_bytes") == 0);
  CHECK(served.daemon.stat("evictions_total") == 0);
  CHECK_THROWS(checkpoint.get("w", {.slice = {1}, .read_only = true}).mutable_bytes());
}

TEST_CASE("for lack of descriptors, small segments go before a model") {
  const Served served({{"table", DType::bf16, {300, 64}}, {"w", DType::bf16, {4 * kMiB}}}, {},
                      {.prepare = [] { limit_descriptors(256); }});
  const Checkpoint checkpoint = served.open();
  checkpoint.get("w");
  for (int rank = 0; rank < 300; ++rank) checkpoint.get("table", {.shard = Shard{0, rank, 300}});
  CHECK(served.daemon.stat("evictions_total") > 100);
  checkpoint.get("w");
  CHECK(served.daemon.stat("misses_total") == 301);
}

TEST_CASE("the small tensors of a model hold none of its large ones") {
  const Served served(llama(8, 512, 1024), {"--cache-size", "128MiB"});
  for (const bool is_batch : {true, false}) {
    const Checkpoint checkpoint = served.open();
    std::vector<Tensor> tensors;
    if (is_batch) tensors = checkpoint.load();
    for (std::size_t i = tensors.size(); i < served.tensors.size(); ++i) {
      tensors.push_back(checkpoint.get(served.tensors[i].name));
    }
    CHECK(are_samples(tensors));
    std::erase_if(tensors, [](const Tensor& tensor) { return tensor.shape().size() > 1; });
    CHECK(tensors.size() == 17);
    CHECK(served.daemon.stat("held_bytes") <= 17 * 4096);
    tensors.clear();
    served.daemon.ctl({"evict"});
  }
}

}  // namespace tensord::test
