// Real daemons and the C++ client, over the stand-in for the driver.
#include "store/gpu/gpu.h"

#include <dlpack/dlpack.h>
#include <sys/syscall.h>

#include "store/base/wait.h"
#include "tensord/dlpack.h"
#include "tests/daemon/served.h"
#include "tests/gpu/devices.h"

namespace tensord::test {
namespace {

const BatchOptions kShared{.read_only = true, .device = {"cuda:0"}};
const BatchOptions kPrivate{.device = {"cuda:0"}};

/// What a kernel would see of it.
Tensor seen(const Tensor& tensor) {
  REQUIRE(tensor.gpu());
  const std::uint64_t size = byte_size(tensor.dtype(), tensor.size());
  std::byte* const view = cuda::stand_in_view(address_of(tensor.data()), size);
  REQUIRE((view != nullptr || size == 0));
  return {tensor.name(), tensor.dtype(), tensor.shape(), {std::make_shared<Tensor>(tensor), view}};
}

bool are_right(std::vector<Tensor> tensors, std::uint64_t seed = 1) {
  for (Tensor& tensor : tensors) tensor = seen(tensor);
  return are_samples(tensors, seed);
}

std::uint64_t used_on(int number) {
  const Gpu::Scope scope(Gpu::at(number));
  const MemoryState memory = Gpu::at(number).memory();
  return memory.total - memory.available;
}

/// Why the daemon does not share them, or nothing.
std::string refusal_of(const Checkpoint& checkpoint, const Filter& filter = {},
                       const std::string& device = "cuda:0") {
  std::string reason;
  const auto note = [&](const std::string& said) { reason = said; };
  const auto tensors =
      checkpoint.load(filter, {.read_only = true, .device = {device, false, note}});
  CHECK(are_right(tensors));
  CHECK(tensors.at(0).read_only() == reason.empty());
  return reason;
}

/// Its model has 24 MiB.
struct OnGpu : Served {
  explicit OnGpu(Words flags = {"--gpu", "0,1"}, Daemon::Options options = {.grpc = true})
      : Served(vectors(6, 2 * kMiB), std::move(flags), std::move(options)) {}

  std::uint64_t cached() const { return daemon.stat("gpu0_cached_bytes"); }
};

}  // namespace

TEST_CASE_FIXTURE(OnGpu, "workers share one copy on the GPU, and none is kept in main memory") {
  std::vector<Tensor> first = open().load({}, kShared);
  std::vector<Tensor> second = open().load({}, kShared);
  CHECK((are_right(first) && are_right(second)));
  CHECK(used_on(0) == 24 * kMiB);
  CHECK((cached() == 24 * kMiB && daemon.stat("gpu0_held_bytes") == 24 * kMiB));
  CHECK(daemon.stat("cached_bytes") + daemon.stat("held_bytes") + daemon.stat("gpu1_segments") ==
        0);
  CHECK(daemon.connect().evict() == 0);
  CHECK_FAILS(first[0].bytes(), invalid_argument, "on a GPU");
  CHECK(Process([&] { *static_cast<volatile char*>(seen(first[0]).data()) = 1; }).wait() != 0);

  DLManagedTensor* managed = to_dlpack(first[0]);
  CHECK((managed->dl_tensor.device.device_type == kDLCUDA &&
         managed->dl_tensor.data == first[0].data()));
  first.clear();
  second.clear();
  CHECK(daemon.stat("gpu0_held_bytes") > 0);
  managed->deleter(managed);
  CHECK(daemon.connect().evict() == 24 * kMiB);
  CHECK(used_on(0) == 0);
}

TEST_CASE_FIXTURE(OnGpu, "any result on a GPU equals that in main memory") {
  std::vector<Spec> specs = llama(2, 200, 9001);
  specs.push_back({"empty", DType::bf16, {0, 3}});
  write_sample(root / "llama", specs);
  std::filesystem::copy(TENSORD_SOURCE "/tests/format/quantised/awq.tar", root.path());
  const Daemon node({"--upstream", daemon.remote(), "--gpu", "all"});
  const Derived embedding(specs[0].name);
  const std::vector<Request> derived{
      {specs[0].name, DType::f16, {Range{3, 900, 7}}},
      {.derived = Derived::concat({embedding, embedding}, 1).transpose()}};
  for (const Client& client : {daemon.connect(), node.connect()}) {
    for (const int rank : {0, 1}) {
      const BatchOptions own{.read_only = true, .device = {"cuda:" + std::to_string(rank)}};
      const auto check = [&](const auto& fetch) {
        const std::vector<Tensor> got = fetch(own);
        const std::vector<Tensor> wanted = fetch({});
        REQUIRE(got.size() == wanted.size());
        for (std::size_t i = 0; i < got.size(); ++i) {
          CHECK(
              (got[i].read_only() && got[i].gpu() == rank && address_of(got[i].data()) % 256 == 0));
          CHECK((bytes_of(seen(got[i])) == bytes_of(wanted[i])));
        }
      };
      const Filter sharded{.dtype = DType::f32, .shards = {{"*proj*", {1, rank, 2}}}};
      check([&](const BatchOptions& how) { return client.open("llama").load(sharded, how); });
      check([&](const BatchOptions& how) { return client.open("llama").get_many(derived, how); });
      check([&](const BatchOptions& how) { return client.open("awq.tar").load(kAsF32, how); });
    }
  }
}

TEST_CASE_FIXTURE(OnGpu, "single gets of small tensors do not take a granule each") {
  write_sample(root / "small", vectors(200, 100));
  const Checkpoint small = open("small");
  std::vector<Tensor> tensors;
  for (const std::string& name : small.names()) {
    tensors.push_back(small.get(name, {.read_only = true, .device = {"cuda:0"}}));
  }
  CHECK(are_right(tensors));
  CHECK(cached() <= 20 * kMiB);
}

TEST_CASE_FIXTURE(
    OnGpu, "a worker that may write gets its own copy, from the shared one if there is one") {
  CHECK(are_right(open().load({}, kPrivate)));
  CHECK((cached() == 0 && used_on(0) == 0));
  daemon.connect().evict();

  const std::vector<Tensor> shared = open().load({}, kShared);
  const std::vector<Tensor> own = open().load({}, kPrivate);
  CHECK((are_right(own) && !own[0].read_only()));
  CHECK((used_on(0) == 48 * kMiB && daemon.stat("cached_bytes") == 0));
  seen(own[0]).mutable_bytes()[0] ^= std::byte{1};
  CHECK((!are_right(own) && are_right(shared)));
}

TEST_CASE_FIXTURE(OnGpu, "what the daemon cannot share comes as a private copy, with the reason") {
  CHECK(refusal_of(open()).empty());
  CHECK(refusal_of(Client::connect("embedded:").open(path)).find("--gpu") != std::string::npos);
  if (kHasGrpc)
    CHECK(refusal_of(Client::connect(daemon.remote()).open(path)).find("this host") !=
          std::string::npos);

  const Daemon plain({root.path()});
  CHECK(refusal_of(plain.connect().open(path)).find("--gpu") != std::string::npos);
  CHECK(mappings_of(plain.pid(), "libcuda") == 0);
  CHECK(mappings_of(daemon.pid(), "libcuda") > 0);

  const Daemon other({root.path(), "--gpu", "1:30MiB"});
  const Checkpoint model = other.connect().open(path);
  CHECK(refusal_of(model).find("does not name \"" + Gpu::at(0).uuid()) != std::string::npos);
  const std::vector<Tensor> held = model.load({}, {.read_only = true, .device = {"cuda:1"}});
  const std::string reason = refusal_of(model, kAsF32, "cuda:1");
  CHECK((reason.find("budget is 30") != std::string::npos &&
         reason.find(std::to_string(getpid())) != std::string::npos));
  CHECK(other.stat("gpu_refusals_total") == 2);
}

TEST_CASE_FIXTURE(OnGpu, "idle segments make way for other segments, and for other programs") {
  write_sample(root / "large", vectors(12, 8 * kMiB));
  open().load({}, kShared);
  CHECK(are_right(open("large").load({}, kShared)));
  CHECK((cached() <= 205 * kMiB && daemon.stat("gpu0_evictions_total") > 0));

  // There is no room for two copies.
  CHECK(are_right(open("large").load({}, kPrivate)));

  daemon.connect().evict();
  open().load({}, kShared);
  const auto hog = Gpu::at(0).allocate(232 * kMiB);
  CHECK(eventually([&] { return cached() == 0; }));
  CHECK_FAILS(open("large").load({}, kShared), out_of_memory, "private copy on the GPU");
}

TEST_CASE_FIXTURE(OnGpu, "a device goes by its UUID, however a process numbers it") {
  const auto swap = [] { setenv("STAND_IN_GPUS", (kSecondGpu + "," + kFirstGpu).c_str(), 1); };
  for (const std::string& name : {std::string("1"), Gpu::at(0).uuid().substr(0, 12)}) {
    const Daemon other({root.path(), "--gpu", name}, {.prepare = swap});
    CHECK(refusal_of(other.connect().open(path)).empty());
    CHECK(other.stat("gpu1_cached_bytes") == 24 * kMiB);
  }
}

TEST_CASE("tensors on a GPU outlive the daemon, and the next one serves the same memory") {
  const Keeper keeper;
  const std::string metrics = free_address();
  OnGpu served({"--gpu", "0", "--keeper", keeper.socket(), "--metrics", metrics});
  std::vector<Tensor> first = served.open().load({}, kShared);
  served.daemon.stop(SIGKILL);
  CHECK(are_right(first));
  served.daemon.start();
  CHECK(served.daemon.stat("gpu0_held_bytes") == 24 * kMiB);
  CHECK(are_right(served.open().load({}, kShared)));
  CHECK((served.daemon.stat("decoded_bytes_total") == 0 && used_on(0) == 24 * kMiB));
  const std::string line = "tensord_gpu_cached_bytes{gpu=\"" + Gpu::at(0).uuid() + "\"} 25165824";
  CHECK(run({"curl", "-s", "--noproxy", "*", "http://" + metrics + "/metrics"}).out.find(line) !=
        std::string::npos);

  replace_sample(served.path, served.tensors, 2);
  CHECK(are_right(served.open().load({}, kShared), 2));
  CHECK(are_right(std::exchange(first, {})));
  CHECK(eventually([&] { return used_on(0) == 24 * kMiB; }));

  served.daemon.stop();
  const Daemon without({served.root.path(), "--keeper", keeper.socket()});
  CHECK(eventually([&] { return used_on(0) == 0; }));
}

TEST_CASE("another user never gets memory that this one's workers use" *
          doctest::skip(geteuid() != 0)) {
  const OnGpu served({"--gpu", "0", "--group", "nogroup"});
  const std::vector<Tensor> ours = served.open().load({}, kShared);
  // The daemon knows a caller's user from the connection, which a thread can make as another.
  REQUIRE(syscall(SYS_setresgid, -1, 65534, -1) + syscall(SYS_setresuid, -1, 65534, -1) == 0);
  const AtExit restore([] {
    syscall(SYS_setresuid, -1, 0, -1);
    syscall(SYS_setresgid, -1, 0, -1);
  });
  CHECK(are_right(served.open().load({}, kShared)));
  CHECK(used_on(0) == 48 * kMiB);
}

TEST_CASE_FIXTURE(OnGpu, "a forked child, a wrong device and a missing one get errors") {
  std::vector<Tensor> tensors = open().load({}, kShared);
  Process child([&] {
    tensors.clear();
    try {
      open().load({}, kShared);
    } catch (const Error& error) {
      require(std::string(error.what()).find("forked") != std::string::npos, error.what());
      return require(are_samples(open().load()), "main memory works");
    }
    require(false, "an error");
  });
  CHECK(child.wait() == 0);
  CHECK(are_right(tensors));

  CHECK_FAILS(open().get("t0", {.device = {"cuda:2"}}), invalid_argument, "sees 2");
  for (const char* name : {"cuda", "gpu:0", "cuda:0x", "cuda:"}) {
    CHECK_FAILS(open().get("t0", {.device = {name}}), invalid_argument, "is no device");
  }
  const auto start = [&](const std::string& gpus, const std::function<void()>& prepare = {}) {
    const Output output =
        run({program("tensord"), root.path(), "--socket", root / "s", "--gpu", gpus}, prepare);
    CHECK(output.code != 0);
    return output.err;
  };
  CHECK(start("2").find("1 is " + Gpu::at(1).uuid()) != std::string::npos);
  CHECK(start("GPU-").find("several") != std::string::npos);
  CHECK(start("first").find("is no GPU") != std::string::npos);
  CHECK(start("0:much").find("is no size") != std::string::npos);
  CHECK(start("0", [] { unsetenv("STAND_IN_GPUS"); }).find("no GPU can be used") !=
        std::string::npos);
}

}  // namespace tensord::test
