// Disks that fail or hang.
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <future>

#include "tests/daemon/served.h"
#include "tests/support/faulty_mount.h"

namespace tensord::test {
namespace {

namespace fs = std::filesystem;

/// Makes madvise answer EINVAL to MADV_POPULATE_READ and all later advice, as Linux 5.13 does.
void refuse_newer_advice() {
  std::array<sock_filter, 6> rules{{
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_madvise, 0, 3),
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, args[2])),
      BPF_JUMP(BPF_JMP | BPF_JGE | BPF_K, 22, 0, 1),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EINVAL),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  }};
  const sock_fprog filter{rules.size(), rules.data()};
  require(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
              prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter) == 0,
          "the filter is installed");
}

/// A daemon with a sound root, and a second whose disk misbehaves on demand.
struct Faulty : FaultyMount {
  Faulty() { write_sample(disk / "slow", tensors); }
  ~Faulty() { let_go(); }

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
  Served served{vectors(4, 2 * kMiB), {mount.path()}, {.grpc = true}};
};

}  // namespace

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
  // The disk still hangs, so only a build that has begun again can account for these.
  CHECK(eventually([&] { return served.daemon.stat("misses_total") == 2 * tensors.size(); }));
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

TEST_CASE_FIXTURE(Faulty, "a change by another host fails a read, whatever attributes are cached" *
                              doctest::skip(lacks_fuse())) {
  const Checkpoint checkpoint = Client::connect(either_endpoint()).open("slow");
  CHECK(is_sample(checkpoint.get("t0")));
  write_sample(disk / "slow", tensors, 2);
  CHECK_FAILS(checkpoint.get("t5"), changed, "changed, reopen");
  CHECK(are_samples(served.open("slow").load(), 2));
}

TEST_CASE_FIXTURE(Faulty, "warming a direct file reads it, on a kernel of any age, or fails" *
                              doctest::skip(lacks_fuse())) {
  Daemon::Options options;
  SUBCASE("this kernel") {}
  SUBCASE("before Linux 5.14") { options.prepare = refuse_newer_advice; }
  const Daemon daemon({"--direct", mount.path()}, options);
  set("fail");
  CHECK_FAILS(daemon.connect().open("slow").warm(), io, "I/O error");
  clear("fail");
  const Checkpoint checkpoint = daemon.connect().open("slow");
  CHECK(reads_for([&] { checkpoint.warm(); }).bytes > 20 * kMiB);
  CHECK(are_samples(checkpoint.load(kAsF32)));
}

}  // namespace tensord::test
