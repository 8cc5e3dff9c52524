// Files that change, and disks that fail or hang.
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <future>

#include "tests/daemon/served.h"

namespace tensord::test {
namespace {

namespace fs = std::filesystem;

bool lacks_fuse() { return access("/dev/fuse", R_OK | W_OK) != 0; }

/// A daemon with a sound root, and a second whose disk misbehaves on demand.
struct Faulty {
  Faulty() {
    write_sample(disk / "slow", tensors);
    require(eventually([&] { return fs::exists(mount / "slow"); }), "the file system mounts");
  }

  ~Faulty() {
    for (const char* flag : {"hang", "freeze"}) fs::remove(disk / flag);
    served.daemon.stop(SIGKILL);
    file_system.kill(SIGTERM);
  }

  void set(const char* flag) const { write_file(disk / flag, ""); }
  void clear(const char* flag) const { fs::remove(disk / flag); }

  /// Starts a load, and returns once the daemon is stuck in the middle of it.
  std::future<std::vector<Tensor>> start_hung_load(const std::string& endpoint,
                                                   const CallOptions& call = {}) const {
    const Checkpoint checkpoint = Client::connect(endpoint).open("slow");
    set("hang");
    auto load =
        std::async(std::launch::async, [=] { return checkpoint.load(kAsF32, {.call = call}); });
    require(eventually([&] { return fs::exists(disk / "hanging"); }), "the read hangs");
    return load;
  }

  std::string either_endpoint() const {
    std::string endpoint;
    SUBCASE("unix") { endpoint = served.daemon.local(); }
    SUBCASE("grpc") { endpoint = served.daemon.remote(); }
    return endpoint;
  }

  const std::vector<Spec> tensors = vectors(6, 2 * kMiB);
  const TempDir disk;
  const TempDir mount;
  Process file_system{[&] { exec({FAULTY_FS, disk.path(), mount.path()}); }};
  Served served{vectors(4, 2 * kMiB), {mount.path()}, {.grpc = true}};
};

}  // namespace

TEST_CASE("a file changed in place fails the open checkpoint, and spares the tensors in hand") {
  const Served served(vectors(3, kMiB));
  const Checkpoint checkpoint = served.open();
  const Tensor held = checkpoint.get("t0");
  SUBCASE("truncated") { fs::resize_file(served.path, 4096); }
  SUBCASE("saved over") { write_sample(served.path, served.tensors, 2); }
  SUBCASE("saved over, with the old mtime put back") {
    const auto modified = fs::last_write_time(served.path);
    write_sample(served.path, served.tensors, 2);
    fs::last_write_time(served.path, modified);
  }
  CHECK_FAILS(checkpoint.get("t2"), changed, "changed, reopen");
  CHECK_FAILS(checkpoint.get("t0"), changed, "changed, reopen");
  write_sample(served.path, served.tensors, 3);
  CHECK(are_samples(served.open().load(), 3));
  CHECK_FAILS(checkpoint.get("t2"), changed, "changed, reopen");
  CHECK(is_sample(held));
}

TEST_CASE("a version that loses its name keeps serving, and is freed with its last holder") {
  const Served served(vectors(3, kMiB));
  fs::create_symlink("model", served.root / "link");
  std::optional<Checkpoint> checkpoint = served.open("link");
  std::optional<Tensor> held = checkpoint->get("t0");
  SUBCASE("renamed over") { replace_sample(served.path, served.tensors, 2); }
  SUBCASE("deleted") {
    fs::remove(served.path);
    CHECK_FAILS(served.open("link"), checkpoint_not_found, "link");
    write_sample(served.path, served.tensors, 2);
  }
  SUBCASE("the symlink retargeted") {
    write_sample(served.root / "other", served.tensors, 2);
    fs::remove(served.root / "link");
    fs::create_symlink("other", served.root / "link");
  }
  CHECK(is_sample(served.open("link").get("t1"), 2));
  CHECK(are_samples(checkpoint->load(kAsF32), 1));
  CHECK(served.daemon.stat("checkpoints") == 2);

  checkpoint.reset();
  CHECK(eventually([&] { return served.daemon.stat("checkpoints") == 1; }));
  CHECK(eventually([&] { return served.daemon.stat("cached_bytes") == 4 * kMiB; }));
  CHECK(is_sample(*held));
  held.reset();
  CHECK(eventually([&] { return served.daemon.stat("cached_bytes") == 2 * kMiB; }));
}

TEST_CASE("a new hard link is no change") {
  const Served served;
  const Checkpoint checkpoint = served.open();
  fs::create_hard_link(served.path, served.root / "backup");
  CHECK(is_sample(checkpoint.get("t0")));
  fs::remove(served.root / "backup");
  CHECK(is_sample(checkpoint.get("t1")));
}

TEST_CASE("one shard of several is replaced") {
  const Served served;
  write_file(served.root / "m/model.safetensors.index.json",
             R"({"weight_map": {"t0": "a", "t1": "b"}})");
  write_sample(served.root / "m/a", {served.tensors[0]});
  write_sample(served.root / "m/b", {served.tensors[1]});
  const Checkpoint before = served.open("m");
  replace_sample(served.root / "m/b", {served.tensors[1]}, 2);
  const Checkpoint after = served.open("m");
  CHECK(are_samples(before.load()));
  CHECK((is_sample(after.get("t0"), 1) && is_sample(after.get("t1"), 2)));
  CHECK(mappings_of(served.daemon.pid(), served.root / "m/a") == 1);
  write_sample(served.root / "m/a", {served.tensors[0]}, 3);
  CHECK_FAILS(after.load(), changed, "changed, reopen");
}

TEST_CASE("a half-written file is refused, even at its full size") {
  const Served served;
  const std::string whole = read_file(served.path);
  write_file(served.root / "half", whole.substr(0, whole.size() / 2));
  CHECK_FAILS(served.open("half"), bad_checkpoint, "incomplete");
  Fd writer(::open((served.root / "half").c_str(), O_WRONLY | O_CLOEXEC));
  fs::resize_file(served.root / "half", whole.size());
  CHECK_FAILS(served.open("half"), changed, "open for writing");
  REQUIRE(write(writer.get(), whole.data(), whole.size()) == std::ssize(whole));
  writer = {};
  CHECK(are_samples(served.open("half").load()));
}

TEST_CASE("a FIFO or a device is refused without being opened") {
  const Served served(vectors(1, 8), {"/dev/null"});
  REQUIRE(mkfifo((served.root / "pipe.safetensors").c_str(), 0600) == 0);
  CHECK_FAILS(served.open("pipe.safetensors"), bad_checkpoint, "FIFO");
  CHECK_FAILS(served.open("/dev/null"), bad_checkpoint, "device");
  CHECK(is_sample(served.open().get("t0")));
}

TEST_CASE_FIXTURE(Faulty, "a change in the middle of a read fails that read" *
                              doctest::skip(lacks_fuse())) {
  auto load = start_hung_load(either_endpoint());
  write_sample(disk / "slow", tensors, 2);
  clear("hang");
  CHECK_FAILS(load.get(), changed, "changed, reopen");
  CHECK(served.daemon.stat("cached_bytes") == 0);
  CHECK(are_samples(served.open("slow").load(), 2));
}

TEST_CASE_FIXTURE(Faulty, "a truncation in the middle of a read fails that read" *
                              doctest::skip(lacks_fuse())) {
  auto load = start_hung_load(either_endpoint());
  fs::resize_file(disk / "slow", 4096);
  clear("hang");
  CHECK_FAILS(load.get(), changed, "changed, reopen");
  CHECK_FAILS(served.open("slow"), bad_checkpoint, "incomplete");
}

TEST_CASE_FIXTURE(Faulty, "an I/O error gives no zeros, and passes" * doctest::skip(lacks_fuse())) {
  const Checkpoint checkpoint = Client::connect(either_endpoint()).open("slow");
  set("fail");
  CHECK_FAILS(checkpoint.load(kAsF32), io, "I/O error");
  clear("fail");
  CHECK(are_samples(served.open("slow").load(kAsF32)));
  CHECK(are_samples(checkpoint.load()));
}

TEST_CASE_FIXTURE(Faulty, "a hung mount stalls no other checkpoint" * doctest::skip(lacks_fuse())) {
  std::stop_source source;
  auto load = start_hung_load(either_endpoint(), {.stop = source.get_token()});
  set("freeze");
  const CallOptions soon{.deadline =
                             std::chrono::steady_clock::now() + std::chrono::milliseconds(200)};
  CHECK_FAILS(served.daemon.connect().open("slow", {.call = soon}), deadline_exceeded, "deadline");
  CHECK(are_samples(served.open().load(kAsF32)));
  CHECK(are_samples(Client::connect(served.daemon.remote()).open("model").load()));
  CHECK(served.daemon.ctl({"files"}).code == 0);
  replace_sample(served.path, served.tensors, 2);
  CHECK(eventually([&] { return served.daemon.stat("checkpoints") == 1; }));
  source.request_stop();
  CHECK_FAILS(load.get(), cancelled, "cancelled");
}

TEST_CASE_FIXTURE(Faulty, "if a decode's caller leaves, one who waits takes over" *
                              doctest::skip(lacks_fuse())) {
  std::stop_source source;
  auto leaving = start_hung_load(served.daemon.local(), {.stop = source.get_token()});
  auto waiting = std::async(std::launch::async, [&] { return served.open("slow").load(kAsF32); });
  REQUIRE(eventually([&] { return served.daemon.stat("hits_total") > 0; }));
  source.request_stop();
  CHECK_FAILS(leaving.get(), cancelled, "cancelled");
  clear("hang");
  CHECK(are_samples(waiting.get()));
}

TEST_CASE_FIXTURE(Faulty, "a small get does not wait for the batch that has it" *
                              doctest::skip(lacks_fuse())) {
  write_file(served.root / "both/model.safetensors.index.json",
             R"({"weight_map": {"big": ")" + mount / "big" + R"(", "small": "small"}})");
  write_sample(disk / "big", {{"big", DType::bf16, {40 * kMiB}}});
  write_sample(served.root / "both/small", {{"small", DType::bf16, {8}}});
  const Checkpoint checkpoint = served.open("both");
  set("hang");
  auto load = std::async(std::launch::async, [&] { return checkpoint.load(); });
  REQUIRE(eventually([&] { return fs::exists(disk / "hanging"); }));
  CHECK(is_sample(checkpoint.get("small")));
  clear("hang");
  CHECK(are_samples(load.get()));
  CHECK(served.daemon.stat("misses_total") == 2);
}

}  // namespace tensord::test
