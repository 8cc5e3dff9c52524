// The cache outlives the daemon, and clients ride out the gap.
#include <fmt/core.h>
#include <sys/stat.h>

#include <random>
#include <sstream>
#include <thread>

#include "proto/address.h"
#include "server/keeper/remote_depot.h"
#include "store/base/digest.h"
#include "store/cache/description.h"
#include "store/os/holds.h"
#include "tests/daemon/served.h"

namespace tensord::test {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

/// Its "model" has 32 MiB as f32.
struct Kept {
  explicit Kept(Words flags = {})
      : served(vectors(8, kMiB), with_keeper(std::move(flags)), {.grpc = true}) {}

  Words with_keeper(Words flags) const {
    flags.insert(flags.end(), {"--keeper", keeper.socket()});
    return flags;
  }

  void restart(int signal = SIGKILL) {
    served.daemon.stop(signal);
    served.daemon.start();
  }

  std::uint64_t stat(const std::string& name) const { return served.daemon.stat(name); }

  Keeper keeper;
  Served served;
};

/// Adds the size of each segment that the process has open or mapped, by its inode.
void find_segments(pid_t pid, std::map<std::uint64_t, std::uint64_t>& sizes) {
  constexpr std::string_view kName = "/memfd:tensord (deleted)";
  std::error_code gone;
  for (const auto& link : fs::directory_iterator(fmt::format("/proc/{}/fd", pid), gone)) {
    struct stat status {};
    if (fs::read_symlink(link, gone) == kName && stat(link.path().c_str(), &status) == 0) {
      sizes[status.st_ino] = status.st_size;
    }
  }
  std::istringstream maps(read_file(fmt::format("/proc/{}/maps", pid)));
  for (std::string line; std::getline(maps, line);) {
    std::uint64_t begin = 0;
    std::uint64_t end = 0;
    std::uint64_t inode = 0;
    if (line.ends_with(kName) &&
        std::sscanf(line.c_str(), "%lx-%lx %*s %*s %*s %lu", &begin, &end, &inode) == 3) {
      sizes.try_emplace(inode, end - begin);
    }
  }
}

std::uint64_t segment_bytes_of(const std::vector<pid_t>& pids) {
  std::map<std::uint64_t, std::uint64_t> sizes;
  for (const pid_t pid : pids) find_segments(pid, sizes);
  std::uint64_t sum = 0;
  for (const auto& [inode, size] : sizes) sum += size;
  return sum;
}

}  // namespace

TEST_CASE("50 restarts fail no worker, and make no second copy") {
  Kept kept;
  const std::string endpoint = kept.served.daemon.local();
  const auto load = [&] {
    std::vector<Tensor> tensors = Client::connect(endpoint).open("model").load(kAsF32);
    require(tensors.size() == 8 && is_sample(tensors[0]) && is_sample(tensors[7]),
            "they are right");
    return tensors;
  };
  const Baton baton;
  std::vector<Process> workers;
  workers.reserve(8);
  for (int i = 0; i < 8; ++i) {
    workers.emplace_back([&] {
      const std::vector<Tensor> held = load();
      baton.pass();
      pause();
    });
  }
  for (int i = 0; i < 2; ++i) {
    workers.emplace_back([&] {
      while (true) require(Process(load).wait() == 0, "each new worker succeeds");
    });
  }
  std::mt19937 random(1);
  std::uint64_t peak = 0;
  for (int round = 0; round < 50; ++round) {
    // The first ones come while the model is being built.
    std::this_thread::sleep_for(1ms * (random() % (5 + 2 * round)));
    kept.restart(round % 2 ? SIGTERM : SIGKILL);
    std::vector<pid_t> pids{kept.keeper.pid(), kept.served.daemon.pid()};
    for (const Process& worker : workers) pids.push_back(worker.pid());
    peak = std::max(peak, segment_bytes_of(pids));
  }
  for (int i = 0; i < 8; ++i) baton.take();
  for (Process& worker : workers) CHECK(worker.is_running());
  CHECK(peak >= 32 * kMiB);
  CHECK(peak < 32 * kMiB * 105 / 100);
  CHECK(kept.stat("decoded_bytes_total") == 0);
  CHECK(kept.stat("held_bytes") == 32 * kMiB);
}

TEST_CASE("the next daemon has the results, the holders, the aliases and the pins") {
  Kept kept({"--cache-size", "100MiB"});
  const Daemon& daemon = kept.served.daemon;
  write_sample(kept.served.root / "pinned", vectors(2, kMiB));
  const Client client = daemon.connect();
  client.load("model", "chat");
  client.pin("pinned", DType::f32);
  const Checkpoint open = client.open("chat");
  const GetOptions shard{.shard = Shard{0, 0, 2}};
  const Derived fused = Derived::concat({Derived("t0"), Derived("t1")}, 0);
  Tensor own = Tensor::zeros("own", DType::u8, {kMiB});
  const auto get_all = [&] {
    return std::vector{open.get("t0", {.dtype = DType::f32}), open.get("t1", shard),
                       open.get(fused), client.share({&own, 1})[0]};
  };
  const std::vector<Tensor> held = get_all();
  const std::uint64_t cached = kept.stat("cached_bytes");

  for (const int signal : {SIGKILL, SIGTERM}) {
    kept.restart(signal);
    CHECK(client.evict() == 0);
    CHECK(kept.stat("cached_bytes") == cached);
    CHECK(kept.stat("ledger_segments_bytes") == cached);
    CHECK(kept.stat("pinned_bytes") == 8 * kMiB);
    CHECK(client.clients().at(0).held_bytes == cached - 8 * kMiB);
    CHECK(std::ranges::equal(get_all(), held, {}, bytes_of, bytes_of));
    CHECK(client.open("chat").version() == open.version());
    CHECK(kept.stat("decoded_bytes_total") == 0);
  }
  write_sparse(kept.served.root / "large", vectors(1, 45 * kMiB));
  CHECK_FAILS(client.open("large").load(), out_of_memory, "pins: 8.00 MiB");
}

TEST_CASE("an idle worker's version is still held for it after a restart") {
  Kept kept;
  const Checkpoint open = kept.served.open();
  kept.restart();
  REQUIRE(eventually([&] {
    const auto files = kept.served.daemon.connect().files();
    return !files.empty() && files[0].clients == 1;
  }));
  replace_sample(kept.served.path, kept.served.tensors, 2);
  CHECK(is_sample(kept.served.open().get("t0"), 2));
  std::this_thread::sleep_for(1s);
  CHECK(is_sample(open.get("t1"), 1));
}

TEST_CASE("a file replaced while the daemon is down is served new, and the old counts while held") {
  Kept kept;
  std::vector<Tensor> held = kept.served.open().load(kAsF32);
  kept.served.daemon.stop(SIGKILL);
  SUBCASE("by a rename") { replace_sample(kept.served.path, kept.served.tensors, 2); }
  SUBCASE("in place, with its time put back") {
    const auto time = fs::last_write_time(kept.served.path);
    write_sample(kept.served.path, kept.served.tensors, 2);
    fs::last_write_time(kept.served.path, time);
  }
  kept.served.daemon.start();
  CHECK(are_samples(kept.served.open().load(kAsF32), 2));
  CHECK(kept.stat("cached_bytes") == 64 * kMiB);
  CHECK(kept.served.daemon.connect().files().at(1).outdated);
  CHECK(are_samples(held, 1));
  held.clear();
  CHECK(eventually([&] { return kept.stat("cached_bytes") == 32 * kMiB; }));
  CHECK(eventually([&] { return segment_bytes_of({kept.keeper.pid()}) < 33 * kMiB; }));
}

TEST_CASE("a segment that is damaged, unknown or of another revision is never served") {
  Kept kept;
  kept.served.open().get("t0");
  kept.served.daemon.stop();
  const auto depot = std::make_shared<RemoteDepot>(kept.keeper.socket(), [](auto&) {});
  std::optional<Label> label;
  for (const Deposited& each : depot->collect({})) {
    if (auto found = read_label(each.file); found->kind == Label::Kind::segment) label = found;
  }
  // Zeros, under the true segment's description or one like it.
  Description description = from_label(label.value());
  Fd file = make_memory_file("tensord", description.size);
  Fd hold;
  bool is_served = false;
  SUBCASE("unchanged, to show that the others would be") {
    label_and_seal(file, *label);
    is_served = true;
  }
  SUBCASE("another revision") {
    ++description.decoder_revision;
    label_and_seal(file, to_label(description));
    hold = lend(file, getpid());
  }
  SUBCASE("an unknown kind") {
    label_and_seal(file, {Label::Kind{99}, label->text, description.size});
  }
  SUBCASE("a result past the end") {
    description.extents[0].end += 1;
    label_and_seal(file, to_label(description));
  }
  SUBCASE("cut short") {
    label->text.pop_back();
    label_and_seal(file, *label);
  }
  for (const bool is_sealed : {true, false}) {
    SUBCASE(is_sealed ? "a changed byte" : "not sealed") {
      label_and_seal(file, *label);
      std::string bytes = read_file(file.proc_path());
      if (is_sealed) bytes[description.size + 5] ^= 1;
      file = make_memory_file("tensord", 0);
      write_all(file.get(), std::as_bytes(std::span(bytes)), "cannot copy it");
      if (is_sealed) seal(file);
    }
  }
  {
    const Deposited forged = depot->deposit(std::move(file));
    depot->close();
  }
  kept.served.daemon.start();
  CHECK(kept.stat("cached_bytes") == (is_served || hold ? 2 * kMiB : 0));
  CHECK(is_sample(kept.served.open().get("t0")) != is_served);
  hold = {};
  CHECK(eventually([&] { return kept.stat("cached_bytes") == 2 * kMiB; }));
}

TEST_CASE("the daemon goes on without its keeper, and gives the next one everything") {
  Kept kept;
  const Checkpoint open = kept.served.open();
  open.get("t0");
  bool stalls = false;
  SUBCASE("it dies") { kept.keeper.stop(); }
  SUBCASE("it stalls") { stalls = kill(kept.keeper.pid(), SIGSTOP) == 0; }
  open.get("t1");
  kept.served.daemon.connect().evict();
  const std::vector held{open.get("t2"), open.get("t3")};
  CHECK(eventually([&] { return kept.stat("keeper_connected") == 0; }));
  stalls ? void(kill(kept.keeper.pid(), SIGCONT)) : kept.keeper.start();
  CHECK(eventually([&] { return kept.stat("keeper_connected") == 1; }));
  const std::uint64_t cached = kept.stat("cached_bytes");
  kept.restart();
  CHECK(kept.stat("cached_bytes") == cached);
  CHECK(are_samples({open.get("t2"), open.get("t3")}));
  CHECK(kept.stat("decoded_bytes_total") == 0);
}

TEST_CASE("a keeper serves only its own user" * doctest::skip(geteuid() != 0)) {
  Kept kept;
  kept.served.open().get("t0");
  kept.served.daemon.stop();
  fs::permissions(kept.keeper.socket(), fs::perms::all);
  CHECK(Process([&] {
          become(12345, 12345);
          const auto depot = std::make_shared<RemoteDepot>(kept.keeper.socket(), [](auto&) {});
          require(depot->collect({}).empty() && !depot->is_reachable(), "it gets nothing");
        }).wait() == 0);
}

TEST_CASE("a restarted node fetches nothing again" * doctest::skip(!kHasGrpc)) {
  const Served origin(vectors(4, kMiB), {}, {.grpc = true});
  const Keeper keeper;
  Daemon node({"--upstream", origin.daemon.remote(), "--keeper", keeper.socket()});
  const auto held = node.connect().open("model").load({.dtype = DType::f32, .exclude = {"t3"}});
  for (const std::uint64_t decoded : {4 * kMiB, 0 * kMiB}) {
    node.stop(SIGKILL);
    node.start();
    CHECK(are_samples(node.connect().open("model").load(kAsF32)));
    CHECK(node.stat("decoded_bytes_total") == decoded);
  }
  node.stop();
  replace_sample(origin.path, origin.tensors, 2);
  node.start();
  CHECK(are_samples(node.connect().open("model").load(kAsF32), 2));
}

TEST_CASE("a call that loses its daemon after the first reply goes on with the next") {
  Kept kept;
  Daemon& daemon = kept.served.daemon;
  for (const std::string& endpoint : {daemon.local(), daemon.remote()}) {
    std::vector<std::string> received;
    const auto take = [&](std::size_t tensor, Bytes bytes) {
      if (tensor == 1 && received[1].empty()) kept.restart();
      received[tensor] += as_text(bytes);
    };
    Client::connect(endpoint).open("model").stream(
        {},
        {[&](const auto& tensors) { received.insert(received.end(), tensors.size(), ""); }, take});
    CHECK(std::ranges::equal(received, kept.served.tensors, {}, {},
                             [](const Spec& tensor) { return sample_bytes(tensor); }));
  }
}

TEST_CASE("a client waits for a daemon only if there was one") {
  Served served;
  int waits = 0;
  const CallOptions impatient{.on_wait = [&] {
    if (++waits == 20) throw Error(ErrorCode::cancelled, "it waits");
  }};
  const auto connect = [&](const ConnectOptions& options) {
    waits = 0;
    Client::connect(options, impatient);
  };
  CHECK_FAILS(connect({"unix:" + served.root / "none"}), unavailable, "no daemon");
  served.daemon.stop();
  CHECK_FAILS(connect({served.daemon.local()}), cancelled, "it waits");
  CHECK_FAILS(connect({served.daemon.local(), 0s}), unavailable, "no daemon");
  fs::last_write_time(lock_path(served.daemon.socket()), fs::file_time_type::clock::now() - 1min);
  CHECK_FAILS(connect({served.daemon.local()}), unavailable, "no daemon");
}

TEST_CASE("the decoder revision is raised whenever results change") {
  const Client client = Client::connect("embedded:");
  Digest digest;
  for (const std::string name : {"plain.safetensors", "blocks.gguf", "big.gguf", "dtypes.pt",
                                 "quantised.pt", "views.pt", "stored.npz", "earliest.h5"}) {
    const Checkpoint checkpoint = client.open(TENSORD_SOURCE "/tests/format/fixtures/" + name);
    for (const TensorInfo& tensor : checkpoint.tensors()) {
      digest.add({static_cast<std::uint64_t>(tensor.dtype)});
      for (const DType dtype : {tensor.dtype, DType::f32, DType::f16, DType::bf16}) {
        try {
          digest.add(checkpoint.get(tensor.name, {.dtype = dtype}).bytes());
        } catch (const Error& error) {
          digest.add(to_string(error.code()));
        }
      }
    }
  }
  // quantised_test.cc pins the values of weights with scales.
  Contents contents;
  contents.entries = {{"a", DType::bf16, {4, 6}}, {"b", DType::f16, {4, 6}}};
  const Index index("", std::move(contents), std::vector<std::uint32_t>{0, 1});
  const Derived fused =
      Derived::concat({Derived("a"), Derived("b").cast(DType::bf16)}, 1).transpose(0, 1);
  for (const Request& request :
       {Request{"a", {}, parse_slice("1, ::2")}, Request{"a", {}, {}, Shard{1, 1, 4}},
        Request{"", DType::f32, {}, {}, fused}}) {
    digest.add(ResultKey::of(make_plan(index, request)).selection);
  }
  CHECK(fmt::format("{} {}", kDecoderRevision, digest.text()) ==
        "1 854786f6ffd67e0498ebd6f42179731d");
}

}  // namespace tensord::test
