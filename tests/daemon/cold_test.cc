// What cold loads ask of the storage, and what they leave in memory.

#include <fmt/format.h>

#include <algorithm>
#include <future>
#include <random>

#include "tests/daemon/served.h"
#include "tests/support/faulty_mount.h"

namespace tensord::test {
namespace {

using namespace std::chrono_literals;

struct Cold : FaultyMount {
  using FaultyMount::FaultyMount;

  /// Writes a folder of shards, each with `per_shard` of the tensors.
  void write_shards(const std::string& folder, const std::vector<Spec>& tensors,
                    std::size_t per_shard) const {
    std::string map;
    for (auto first = tensors.begin(); first != tensors.end(); first += per_shard) {
      const std::string file = first->name + ".safetensors";
      write_sample(disk / folder + "/" + file, {first, first + per_shard});
      map += fmt::format(R"({}"{}":"{}")", map.empty() ? "" : ",", first->name, file);
    }
    write_file(disk / folder + "/model.safetensors.index.json", R"({"weight_map":{)" + map + "}}");
  }

  Checkpoint open(const std::string& name) const { return daemon.connect().open(name); }
  std::uint64_t resident() const { return daemon.connect().files().at(0).resident_bytes; }

  const Daemon daemon{{mount.path()}, {.grpc = true}};
};

struct OneHead : Cold {
  OneHead() : Cold(/*has_one_head=*/true) {}
};

}  // namespace

TEST_SUITE_BEGIN("cold" * doctest::skip(lacks_fuse()));

TEST_CASE_FIXTURE(Cold, "a cold load reads its file once, and leaves one copy in memory") {
  write_sample(disk / "model", vectors(12, 4 * kMiB));
  SUBCASE("past the page cache") {}
  SUBCASE("where O_DIRECT is refused") { set("no-direct"); }
  const Checkpoint checkpoint = open("model");
  const Reads reads = reads_for([&] { CHECK(are_samples(checkpoint.load(kAsF32))); });
  CHECK(reads.bytes > 95 * kMiB);
  CHECK(reads.bytes < 97 * kMiB);
  CHECK(resident() < kMiB);
  CHECK((kIsSanitised || memory_of(daemon.pid(), "RssAnon") < 30 * kMiB));
}

TEST_CASE_FIXTURE(Cold, "what someone else has cached is used, and stays") {
  write_sample(disk / "model", vectors(3, 2 * kMiB));
  const Checkpoint checkpoint = open("model");
  read_file(mount / "model");
  CHECK(reads_for([&] { CHECK(are_samples(checkpoint.load())); }).bytes == 0);
  CHECK(resident() >= 12 * kMiB);
}

TEST_CASE_FIXTURE(Cold, "ranks and dtypes that come at about one time read the file once") {
  write_sample(disk / "model",
               {{"rows", DType::bf16, {4096, 4096}}, {"columns", DType::bf16, {4096, 4096}}});
  set("distant");
  const Checkpoint checkpoint = open("model");
  const auto load_rank = [&](std::int64_t rank) {
    return checkpoint.load({.dtype = rank == 4 ? DType::f32 : DType::bf16,
                            .shards = {{"rows", {0, rank % 4, 4}}, {"columns", {1, rank % 4, 4}}}});
  };
  std::vector<std::future<std::vector<Tensor>>> ranks;
  const Reads reads = reads_for([&] {
    for (int rank = 0; rank < 5; ++rank)
      ranks.push_back(std::async(std::launch::async, load_rank, rank));
    for (const auto& rank : ranks) rank.wait();
  });
  CHECK(reads.bytes < 65 * kMiB);
  std::string rows;
  for (int rank = 0; rank < 4; ++rank) rows += bytes_of(ranks[rank].get()[0]);
  CHECK((rows == sample_bytes({"rows", DType::bf16, {4096, 4096}})));
  CHECK(
      (kIsSanitised || eventually([&] { return memory_of(daemon.pid(), "RssAnon") < 30 * kMiB; })));
}

TEST_CASE_FIXTURE(Cold, "a derived tensor reads its inputs once, and leaves no intermediate") {
  const std::vector<Spec> tensors = vectors(4, 2 * kMiB);
  write_shards("folder", tensors, 1);
  const Checkpoint checkpoint = open("folder");
  const Derived fused = Derived::concat({Derived("t0"), Derived("t3"), Derived("t1")});
  const Reads reads = reads_for([&] {
    CHECK((bytes_of(checkpoint.get(fused)) ==
           sample_bytes(tensors[0]) + sample_bytes(tensors[3]) + sample_bytes(tensors[1])));
  });
  CHECK(reads.bytes < 13 * kMiB);
  CHECK(resident() < kMiB);
  CHECK(daemon.stat("cached_bytes") == 12 * kMiB);
}

TEST_CASE_FIXTURE(Cold, "a lone slice reads only what it needs") {
  write_sparse(disk / "model", {{"w", DType::bf16, {1 << 16, 4096}}});
  const Checkpoint checkpoint = open("model");
  CHECK(reads_for([&] { checkpoint.get("w", {.slice = {30'000}}); }).bytes <= 3 * 4096);
  CHECK(reads_for([&] { checkpoint.get("w", {.slice = {Range{1024, 2048}}}); }).bytes < 11 * kMiB);
}

TEST_CASE_FIXTURE(OneHead, "on one head, a long header and a batch are read from front to back") {
  write_sample(disk / "many", vectors(80'000, 512));
  std::optional<Checkpoint> checkpoint;
  CHECK(reads_for([&] { checkpoint = open("many"); }).seeks == 0);
  CHECK(reads_for([&] { CHECK(are_samples(checkpoint->load(kAsF32))); }).seeks <= 3);
}

TEST_CASE_FIXTURE(Cold, "a few gets read little, and gets in any order read nothing twice") {
  write_sparse(disk / "wide", vectors(40, 3 * kMiB));
  std::string endpoint = daemon.local();
  SUBCASE("unix") {}
  SUBCASE("grpc") { endpoint = daemon.remote(); }
  const Checkpoint checkpoint = Client::connect(endpoint).open("wide");
  const auto get_each = [&](const Words& names) {
    return reads_for([&] {
      for (const std::string& name : names) checkpoint.get(name);
    });
  };
  const Reads few = get_each({"t30", "t10", "t11", "t12", "t13", "t14", "t15"});
  CHECK(few.bytes < (7 * 6 + 16) * kMiB);
  Words names = checkpoint.names();
  std::shuffle(names.begin(), names.end(), std::mt19937(2));
  CHECK(few.bytes + get_each(names).bytes < (40 + 7) * 8 * kMiB);
}

TEST_CASE_FIXTURE(Cold, "gets in the order of the file or of the names are read ahead") {
  const std::vector<Spec> tensors = vectors(30, 3 * kMiB);
  write_sample(disk / "model", tensors);
  const Checkpoint checkpoint = open("model");
  Words names = checkpoint.names();
  SUBCASE("of the file") {}
  SUBCASE("of the names, in which t2 lies between t19 and t20") { std::ranges::sort(names); }
  for (const std::string& name : std::span(names).first(12)) CHECK(is_sample(checkpoint.get(name)));
  std::this_thread::sleep_for(300ms);
  set("fail");
  CHECK(is_sample(checkpoint.get(names[12])));
  CHECK_FAILS(checkpoint.get(names[28]), io, "I/O error");
}

TEST_CASE_FIXTURE(Cold, "the headers of shards are read at once, and their data too") {
  write_shards("m", vectors(24, kMiB), 1);
  set("distant");
  std::optional<Checkpoint> checkpoint;
  CHECK(reads_for([&] { checkpoint = open("m"); }).most_files_at_once > 1);
  CHECK(reads_for([&] { CHECK(are_samples(checkpoint->load())); }).most_files_at_once > 1);
}

TEST_CASE_FIXTURE(Cold, "a stream looks at its file's status once, and an idle file gets no look") {
  write_sample(disk / "model", vectors(8, 4 * kMiB));
  const Checkpoint checkpoint = open("model");
  const Reads streaming = reads_for([&] {
    checkpoint.stream({}, {[](const auto&) {}, [](std::size_t, auto) {}});
  });
  CHECK(streaming.looks >= 1);
  CHECK(streaming.looks <= 4);
  CHECK(reads_for([] { std::this_thread::sleep_for(1200ms); }).looks == 0);
}

TEST_CASE_FIXTURE(Cold, "compressed data is read ahead, and does not stay in the page cache") {
  std::string npy = "\x93NUMPY\x01" + std::string{0, 118, 0} +
                    "{'descr': '<u2', 'fortran_order': False, 'shape': (2097152,)}";
  npy.resize(128, ' ');
  write_file(disk / "t0.npy", npy + sample_bytes(vectors(1, 2 * kMiB)[0]));
  REQUIRE(run({"zip", "-qj", disk / "model.npz", disk / "t0.npy"}).code == 0);
  const Checkpoint checkpoint = open("model.npz");
  CHECK((bytes_of(checkpoint.load().at(0)) == sample_bytes(vectors(1, 2 * kMiB)[0])));
  CHECK(resident() < kMiB);
  checkpoint.verify();
  CHECK(resident() < kMiB);
}

TEST_SUITE_END();

}  // namespace tensord::test
