// One copy, and a budget.
#include <fmt/core.h>
#include <sched.h>
#include <sys/mount.h>
#include <unistd.h>

#include <algorithm>
#include <random>
#include <thread>

#include "store/os/holds.h"
#include "store/os/mapping.h"
#include "tests/daemon/served.h"

namespace tensord::test {

TEST_CASE("workers whose batches overlap share one decode, and one copy") {
  const Served served(vectors(12, kMiB));
  const Baton baton;
  std::vector<Process> workers;
  for (const char* glob : {"t[0-7]", "t[4-9]*", "t*", "t1*"}) {
    workers.emplace_back([&] {
      const std::uint64_t before = memory_of(getpid(), "RssAnon");
      const auto tensors = served.open().load({.dtype = DType::f32, .include = {glob}});
      require(are_samples(tensors), "the values are right");
      require(kIsSanitised || memory_of(getpid(), "RssAnon") < before + 2 * kMiB,
              "none is private");
      baton.pass();
      baton.take();
    });
  }
  for (std::size_t i = 0; i < workers.size(); ++i) baton.take();
  CHECK(served.daemon.stat("decoded_bytes_total") == 48 * kMiB);
  CHECK(served.daemon.stat("held_bytes") == 48 * kMiB);
  CHECK(served.daemon.stat("saved_bytes") >= (8 + 6 + 3) * 4 * kMiB);
  CHECK(mappings_of(served.daemon.pid(), served.path) == 1);
  CHECK(mappings_of(served.daemon.pid(), "memfd:") == 0);
}

TEST_CASE("the daemon's own memory stays small after a load" * doctest::skip(kIsSanitised)) {
  const Served served(vectors(8, 16 * kMiB), {}, {.grpc = true});
  CHECK(are_samples(Client::connect(served.daemon.remote()).open("model").load()));
  CHECK(memory_of(served.daemon.pid(), "VmHWM") < 100 * kMiB);
  CHECK(are_samples(served.open().load(kAsF32)));
  CHECK(eventually([&] { return memory_of(served.daemon.pid(), "VmRSS") < 50 * kMiB; }));
}

TEST_CASE("segments are in huge pages wherever the kernel gives shared memory any") {
  const Fd probe = make_memory_file("probe", kHugePage);
  const Mapping mapping(probe.get(), 0, kHugePage, Mapping::Access::write);
  mapping.bytes()[0] = std::byte{1};
  if (!mapping.collapse(0)) {
    MESSAGE("this kernel has no huge pages for shared memory");
    return;
  }
  const Served served(vectors(8, 2 * kMiB));
  const std::vector<Tensor> tensors = served.open().load(kAsF32);
  CHECK(are_samples(tensors));
  // The kernel may fail to find one now and then.
  CHECK(served.daemon.stat("huge_page_bytes") >= 56 * kMiB);
  CHECK(memory_of(getpid(), "ShmemPmdMapped", "smaps_rollup") >= 56 * kMiB);
}

TEST_CASE("one small tensor of a sparse terabyte costs only itself") {
  const Served served;
  write_sparse(served.root / "sparse", {{"before", DType::bf16, {std::int64_t{1} << 38}},
                                        {"small", DType::bf16, {2048}},
                                        {"after", DType::bf16, {1 << 19, 1 << 19}}});
  const Checkpoint checkpoint = served.open("sparse");
  CHECK(bytes_of(checkpoint.get("small")) == std::string(4096, '\0'));
  CHECK(checkpoint.get("after", {.slice = parse_slice("::65536, 3")}).size() == 8);
  CHECK(served.daemon.stat("decoded_bytes_total") == 4096);
  CHECK_FAILS(checkpoint.load(), out_of_memory, "needs 1.00 TiB");
  CHECK((kIsSanitised || memory_of(served.daemon.pid(), "VmHWM") < 100 * kMiB));
}

TEST_CASE("a rank costs only its shard, and a run of rows of a cached tensor costs nothing") {
  const Served served({{"w", DType::bf16, {1024, 1024}}});
  const Checkpoint checkpoint = served.open();
  CHECK(checkpoint.get("w", {.shard = Shard{1, 1, 4}}).shape() == Shape{1024, 256});
  CHECK(served.daemon.stat("cached_bytes") == kMiB / 2);
  checkpoint.get("w");
  CHECK(is_sample(checkpoint.get("w", {.shard = Shard{0, 0, 2}})));
  CHECK(served.daemon.stat("cached_bytes") == kMiB / 2 + 2 * kMiB);
}

TEST_CASE("unheld segments go least recently used first, and held ones stay") {
  const Served served(vectors(6, 4 * kMiB), {"--cache-size", "32MiB"});
  const Checkpoint checkpoint = served.open();
  const auto is_built = [&](const char* name) {
    const std::uint64_t before = served.daemon.stat("misses_total");
    CHECK(is_sample(checkpoint.get(name)));
    return served.daemon.stat("misses_total") > before;
  };
  const Tensor held = checkpoint.get("t0");
  for (const char* name : {"t1", "t2", "t3"}) CHECK(is_built(name));
  CHECK(!is_built("t1"));
  CHECK(is_built("t4"));
  CHECK(served.daemon.stat("cached_bytes") == 32 * kMiB);
  for (const char* name : {"t0", "t1", "t3"}) CHECK(!is_built(name));
  CHECK(is_built("t2"));
}

TEST_CASE("a request that cannot fit says what is needed and who holds what, and evicts nothing") {
  const Served served(vectors(5, 4 * kMiB), {"--cache-size", "32MiB"});
  const Checkpoint checkpoint = served.open();
  const auto held = checkpoint.load({.include = {"t[012]"}});
  checkpoint.get("t3");
  for (const std::string& words : Words{"needs 16.0 MiB", "24.0 MiB is held", "--cache-size",
                                        "--direct", fmt::format("pid {}", getpid())}) {
    CHECK_FAILS(checkpoint.get("t4", {.dtype = DType::f32}), out_of_memory, words);
  }
  CHECK(served.daemon.stat("evictions_total") == 0);
  CHECK(is_sample(checkpoint.get("t4")));
}

TEST_CASE("the cache gives way when the machine runs low" * doctest::skip(geteuid() != 0)) {
  const TempDir fake;
  const auto set_available = [&](int mebibytes) {
    // Always of one length and never truncated, so the daemon sees no half-written file.
    std::FILE* file = std::fopen((fake / "meminfo").c_str(), "r+e");
    fmt::print(file, "MemTotal: 1024000 kB\nMemAvailable: {:7} kB\nShmem: 102400 kB\n",
               mebibytes << 10);
    std::fclose(file);
  };
  write_file(fake / "meminfo", "");
  set_available(900);
  const Served served(
      vectors(3, 4 * kMiB), {}, {.prepare = [&] {
        require(
            unshare(CLONE_NEWNS) == 0 &&
                mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr) == 0 &&
                mount((fake / "meminfo").c_str(), "/proc/meminfo", nullptr, MS_BIND, nullptr) == 0,
            "root can replace /proc/meminfo");
      }});
  CHECK(served.daemon.stat("budget_bytes") / kMiB == 799);  // Less the margin and a connection.
  const Checkpoint checkpoint = served.open();
  const Tensor held = checkpoint.get("t0");
  checkpoint.get("t1");
  set_available(50);
  CHECK(eventually([&] { return served.daemon.stat("cached_bytes") == 8 * kMiB; }));
  CHECK_FAILS(checkpoint.get("t2"), out_of_memory, "the machine can spare");
  CHECK(is_sample(checkpoint.get("t0")));
}

TEST_CASE("100,000 tensors load under a low ulimit, at once or one by one in any order") {
  const int count = kIsSanitised ? 10'000 : 100'000;
  const Served served(vectors(count, 24), {}, {.prepare = [] { limit_descriptors(4096); }});
  CHECK(Process([&] {
          limit_descriptors(1024);
          const Checkpoint checkpoint = served.open();
          std::vector<Tensor> kept = checkpoint.load();
          std::vector<std::string> names = checkpoint.names();
          std::shuffle(names.begin(), names.end(), std::mt19937(3));
          for (const auto& name : names)
            kept.push_back(checkpoint.get(name, {.dtype = DType::f32}));
          require(std::ssize(kept) == 2 * count && are_samples(kept), "all are right");
          require(mappings_of(getpid(), "memfd:") < 1500, "they share few mappings");
        }).wait() == 0);
}

TEST_CASE("10,000 files work, because idle ones are unmapped") {
  const int count = kIsSanitised ? 1000 : 10'000;
  const Served served(vectors(1, 8), {}, {.prepare = [] { limit_descriptors(1024); }});
  const Checkpoint first = served.open();
  for (int i = 0; i < count; ++i) write_sample(served.root / std::to_string(i), served.tensors, i);
  const Client client = served.daemon.connect();
  int right = 0;
  for (int i = 0; i < count; ++i) right += is_sample(client.open(std::to_string(i)).get("t0"), i);
  CHECK(right == count);
  CHECK(mappings_of(served.daemon.pid(), served.root.path()) <= 128);
  CHECK(mappings_of(served.daemon.pid(), served.path) == 1);
}

TEST_CASE("--preload builds before the daemon is ready") {
  const Served served(vectors(2, kMiB), {"--preload", "model:f32"});
  CHECK(served.daemon.stat("cached_bytes") == 8 * kMiB);
  CHECK(are_samples(served.open().load(kAsF32)));
  CHECK(served.daemon.stat("decoded_bytes_total") == 8 * kMiB);
  const Output refused = run({program("tensord"), served.path, "--socket", served.root / "socket",
                              "--preload", "model:f32", "--cache-size", "4MiB"});
  CHECK(refused.code == 1);
  CHECK_SAYS(refused.err, "--cache-size");
}

TEST_CASE("--direct serves more than the budget, with no copy") {
  const TempDir root;
  write_sample(root / "model", vectors(4, 4 * kMiB));
  write_sample(root / "misaligned", {{"odd", DType::u8, {1}}, {"w", DType::bf16, {64}}});
  write_sparse(root / "sparse",
               {{"w", DType::bf16, {std::int64_t{1} << 36}}, {"last", DType::u8, {1}}});
  const Daemon daemon({"--direct", root.path(), "--cache-size", "1MiB"}, {.grpc = true});
  const Checkpoint checkpoint = daemon.connect().open("model");
  std::vector<Tensor> tensors = checkpoint.load();
  CHECK(are_samples(tensors));
  CHECK(are_samples(Client::connect(daemon.remote()).open("model").load()));
  CHECK(daemon.connect().open("sparse").get("last").span<std::uint8_t>()[0] == 0);
  CHECK(daemon.stat("cached_bytes") == 0);
  CHECK(mappings_of(getpid(), root / "model") == 1);
  tensors[0].mutable_bytes()[0] ^= std::byte{1};
  CHECK(is_sample(checkpoint.get("t0")));
  CHECK(is_sample(daemon.connect().open("misaligned").get("w")));
  CHECK(daemon.stat("cached_bytes") > 0);
}

TEST_CASE("a slow reader costs the daemon a bounded buffer" * doctest::skip(kIsSanitised)) {
  const Served served(vectors(1, 8), {}, {.grpc = true});
  write_sparse(served.root / "big", {{"w", DType::bf16, {std::int64_t{1} << 30}}});
  for (const std::string& endpoint : {served.daemon.local(), served.daemon.remote()}) {
    const auto stall = [](std::size_t, auto) {
      std::this_thread::sleep_for(std::chrono::milliseconds(700));
      throw std::domain_error("enough");
    };
    CHECK_THROWS_AS(Client::connect(endpoint).open("big").stream(kAsF32, {[](auto&) {}, stall}),
                    std::domain_error);
  }
  CHECK(memory_of(served.daemon.pid(), "VmHWM") < 100 * kMiB);
}

TEST_CASE("a repeated get from a direct file maps the tensor, not the file") {
  const TempDir root;
  write_sparse(root / "sparse",
               {{"w", DType::u8, {kMiB}}, {"rest", DType::u8, {std::int64_t{1} << 40}}});
  const Daemon daemon({"--direct", root.path()});
  const Checkpoint checkpoint = daemon.connect().open("sparse");
  std::vector<Tensor> kept{checkpoint.get("w")};
  const std::uint64_t before = memory_of(getpid(), "VmSize");
  for (int i = 0; i < 200; ++i) {
    kept.back().mutable_bytes()[0] = std::byte{1};
    CHECK(kept.emplace_back(checkpoint.get("w")).bytes()[0] == std::byte{0});
  }
  CHECK(memory_of(getpid(), "VmSize") < before + 400 * kMiB);
}

}  // namespace tensord::test
