// A node that serves an origin's checkpoints. tests/system/fleet does the same across hosts.
#include <algorithm>
#include <future>

#include "tests/daemon/served.h"
#include "tests/support/relay.h"

namespace tensord::test {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

const Words kImpatient{"--upstream-timeout", "1"};

Words with_upstream(const std::string& address, Words flags = {}) {
  flags.insert(flags.end(), {"--upstream", "grpc://" + address});
  return flags;
}

/// An origin with the sample "model", and a node that reaches it through a relay.
struct Fleet {
  explicit Fleet(std::vector<Spec> sample = vectors(4, 1024), Words node_flags = {})
      : origin(std::move(sample), {}, {.grpc = true}),
        node(with_upstream(relay.address(), std::move(node_flags))) {}

  Checkpoint open(const std::string& name = "model") const { return node.connect().open(name); }

  /// Starts to load the model, and returns once the relay has broken off after `bytes`.
  std::future<std::vector<Tensor>> load_until_cut(std::uint64_t bytes) {
    const Checkpoint model = open();
    relay.cut_after(bytes);
    auto loading = std::async(std::launch::async, [model] { return model.load(kAsF32); });
    REQUIRE(eventually([&] { return relay.is_cut(); }));
    return loading;
  }

  /// Checks that `bytes`, and little else, have crossed the link.
  void check_sent(std::uint64_t bytes, std::uint64_t slack) const {
    CHECK(relay.bytes() >= bytes);
    CHECK(relay.bytes() <= bytes + slack);
  }

  Served origin;
  Relay relay{origin.daemon.address()};
  Daemon node;
};

/// 24 MiB, which is several pieces as f32.
std::vector<Spec> large() { return vectors(3, 4 * kMiB); }
constexpr std::uint64_t kLargeBytes = 24 * kMiB;

/// Runs `work` on four threads at once, and returns how many succeeded.
int four_at_once(const std::function<bool()>& work) {
  std::array<std::future<bool>, 4> results;
  for (auto& result : results) result = std::async(std::launch::async, work);
  return std::ranges::count_if(results, [](auto& result) { return result.get(); });
}

/// What a get comes to: its dtype, shape and bytes, or its error's code.
std::string outcome(const Checkpoint& checkpoint, const std::string& name, const GetOptions& how) {
  try {
    const Tensor tensor = checkpoint.get(name, how);
    std::string text(to_string(tensor.dtype()));
    for (const std::int64_t size : tensor.shape()) text += " " + std::to_string(size);
    return text + ": " + bytes_of(tensor);
  } catch (const Error& error) {
    return std::string(to_string(error.code()));
  }
}

/// Copies the model as `cp -p` does.
void replicate(const Served& from, const Served& to) {
  fs::copy_file(from.path, to.path, fs::copy_options::overwrite_existing);
  fs::last_write_time(to.path, fs::last_write_time(from.path));
}

/// Restarts the origin with a new file that has the old one's mtime, as a reproducible image does.
void redeploy(Served& origin, std::uint64_t seed, std::optional<std::uint64_t> spoilt = {}) {
  const auto modified = fs::last_write_time(origin.path);
  origin.daemon.stop(SIGKILL);
  replace_sample(origin.path, origin.tensors, seed);
  if (spoilt) {
    std::string bytes = read_file(origin.path);
    bytes[bytes.size() - *spoilt] ^= 1;
    write_file(origin.path, bytes);
  }
  fs::last_write_time(origin.path, modified);
  origin.daemon.start();
}

}  // namespace

TEST_CASE("a node has its origin make a derived tensor, which crosses in the narrower dtype") {
  const Fleet fleet(large());
  const Derived fused =
      Derived::stack({Derived("t2"), Derived("t0")}).cast(DType::f32).reshape({4, -1}).transpose();
  const GetOptions half{.shard = Shard{0, 1, 2}};
  const std::string wanted = bytes_of(fleet.origin.open().get(fused, half));
  for (int worker = 0; worker < 2; ++worker)
    CHECK((bytes_of(fleet.open().get(fused, half)) == wanted));
  fleet.check_sent(8 * kMiB, 32 << 10);
  CHECK(fleet.node.stat("decoded_bytes_total") == 16 * kMiB);
}

TEST_CASE("a node fetches only what is asked for, in the narrower dtype") {
  const Fleet fleet({{"a", DType::bf16, {1024, 1024}}, {"b", DType::f32, {1024, 1024}}});
  constexpr std::uint64_t kSlack = 8 << 10;
  CHECK(fleet.relay.bytes() == 0);
  const Checkpoint model = fleet.open();
  CHECK(model.names() == Words{"a", "b"});
  fleet.check_sent(0, kSlack);

  model.get("a", {.dtype = DType::f32, .shard = Shard{.dim = 1, .rank = 1, .world_size = 4}});
  fleet.check_sent(kMiB / 2, kSlack);
  model.get("b", {.dtype = DType::bf16});
  fleet.check_sent(kMiB / 2 + 2 * kMiB, kSlack);
  CHECK(fleet.origin.daemon.stat("cached_bytes") == 0);
}

TEST_CASE("a node fetches the index and the data once, however many workers ask") {
  std::vector<Spec> sample = large();
  for (int i = 0; i < 5000; ++i)
    sample.push_back({std::string(200, 'n') + std::to_string(i), DType::bf16, {0}});
  const Fleet fleet(sample);
  CHECK(four_at_once([&] { return fleet.open().contains("t0"); }) == 4);
  fleet.check_sent(5000 * 200, 5000 * 50);

  const std::uint64_t index_bytes = fleet.relay.bytes();
  const Filter weights{.dtype = DType::f32, .include = {"t*"}};
  CHECK(four_at_once([&] { return are_samples(fleet.open().load(weights)); }) == 4);
  fleet.check_sent(index_bytes + kLargeBytes, kLargeBytes / 100);
  CHECK(fleet.node.stat("decoded_bytes_total") == 2 * kLargeBytes);
}

TEST_CASE("a node gives what its origin gives, for every format, dtype and slice") {
  const Daemon origin({TENSORD_FIXTURES}, {.grpc = true});
  const Daemon node(with_upstream(origin.address()));
  const Words checkpoints = origin.connect().checkpoints();
  CHECK(node.connect().checkpoints() == checkpoints);
  const std::vector<GetOptions> ways{
      {},
      {.dtype = DType::f32},
      {.dtype = DType::f16, .slice = parse_slice("..., 1::2")},
      {.dtype = DType::f32, .slice = parse_slice("-1")},
      {.shard = Shard{.dim = 0, .rank = 1, .world_size = 2}},
  };
  int compared = 0;
  int aliases = 0;
  for (const std::string& name : checkpoints) {
    INFO(name);
    if (origin.ctl({"ls", name}).code != 0) {
      CHECK(node.ctl({"ls", name}).code == 1);
      continue;
    }
    const Checkpoint far = origin.connect().open(name);
    const Checkpoint near = node.connect().open(name);
    CHECK(near.version() == far.version());
    CHECK(near.format() == far.format());
    CHECK(near.metadata() == far.metadata());
    CHECK(near.skipped().size() == far.skipped().size());
    REQUIRE(near.names() == far.names());
    near.verify();
    for (const TensorInfo& tensor : far.tensors()) {
      INFO(tensor.name);
      CHECK(near.info(tensor.name).alias_of == tensor.alias_of);
      aliases += tensor.alias_of.empty() ? 0 : 1;
      for (const GetOptions& how : ways) {
        CHECK(outcome(near, tensor.name, how) == outcome(far, tensor.name, how));
      }
      ++compared;
    }
  }
  CHECK(compared > 200);
  CHECK(aliases > 0);
}

TEST_CASE("quantised weights travel as stored, also where a piece ends inside a block") {
  const Fleet fleet;
  constexpr std::uint64_t kElements = 12 * kMiB;
  std::string file = "GGUF";
  const auto add = [&](auto... numbers) {
    (file.append(reinterpret_cast<const char*>(&numbers), sizeof(numbers)), ...);
  };
  // The version and the counts. Then each tensor's name, shape, type and offset: sixteen f32 that
  // put the q8_0's blocks out of step with the pieces.
  add(3U, 2UL, 0UL);
  add(1UL, 'a', 1U, 16UL, 0U, 0UL);
  add(1UL, 'q', 1U, kElements, 8U, 64UL);
  file.resize(96);
  const std::string data = sample_bytes({"q", DType::bf16, {32 + kElements / 32 * 17}});
  write_file(fleet.origin.root / "q.gguf", file + data);

  const std::vector<Tensor> loaded = fleet.open("q.gguf").load(kAsF32);
  CHECK((bytes_of(loaded.at(1)) == bytes_of(fleet.origin.open("q.gguf").load(kAsF32).at(1))));
  fleet.check_sent(data.size(), data.size() / 100);
}

TEST_CASE("a node brings its token, and checks the origin's certificate") {
  const TempDir secrets;
  write_file(secrets / "token", "right");
  write_file(secrets / "wrong", "wrong");
  for (const char* name : {"origin", "node"}) make_certificate(secrets / name);
  const Served origin(
      vectors(2, 8),
      {"--token-file", secrets / "token", "--tls-cert", secrets / "origin.pem", "--tls-key",
       secrets / "origin.key", "--tls-client-ca", secrets / "node.pem"},
      {.grpc = true});
  const auto load = [&](const char* token, const char* authority) {
    const Daemon node({"--upstream", "grpcs://" + origin.daemon.address(), "--upstream-timeout",
                       "1", "--upstream-token-file", secrets / token, "--upstream-tls-ca",
                       secrets / authority, "--upstream-tls-cert", secrets / "node.pem",
                       "--upstream-tls-key", secrets / "node.key"});
    return node.connect().open("model").load();
  };
  CHECK(are_samples(load("token", "origin.pem")));
  CHECK_FAILS(load("wrong", "origin.pem"), unauthenticated, "upstream: the token");
  CHECK_FAILS(load("token", "node.pem"), unavailable, "upstream: no daemon answers");
}

TEST_CASE("a broken stream resumes from its offset") {
  // One piece, so that to start a piece again would be to send most of it twice.
  Fleet fleet({{"t0", DType::bf16, {8 * kMiB}}});
  const Checkpoint model = fleet.open();
  fleet.relay.cut_after(12 * kMiB);
  auto getting = std::async(std::launch::async, [&] { return model.get("t0"); });
  REQUIRE(eventually([&] { return fleet.relay.is_cut(); }));
  fleet.relay.restore(fleet.origin.daemon.address());
  CHECK(is_sample(getting.get()));
  fleet.check_sent(16 * kMiB, 6 * kMiB);
}

TEST_CASE("a transfer goes on with an origin that has restarted, or with a replica") {
  Fleet fleet(large());
  const Served replica(vectors(1, 8), {}, {.grpc = true});
  replicate(fleet.origin, replica);
  const Checkpoint model = fleet.open();
  auto loading = fleet.load_until_cut(kLargeBytes / 2);
  const Served* next = &replica;
  SUBCASE("killed") {
    fleet.origin.daemon.stop(SIGKILL);
    fleet.origin.daemon.start();
    next = &fleet.origin;
  }
  SUBCASE("a replica, with another path and inode") {
    CHECK(replica.open().version() != model.version());
  }
  fleet.relay.restore(next->daemon.address());
  CHECK(are_samples(loading.get()));
  CHECK(next->daemon.stat("delivered_bytes_total") > 0);
  // A later worker is told the version of the copy that is read now, and shares what is there.
  const Checkpoint later = fleet.open();
  CHECK(later.version() == next->open().version());
  CHECK(are_samples(later.load(kAsF32)));
  CHECK(fleet.node.stat("decoded_bytes_total") == 2 * kLargeBytes);

  // The version is held anew, so it outlasts its file.
  fs::remove(next->path);
  std::this_thread::sleep_for(1s);
  CHECK(is_sample(model.get("t0")));
}

TEST_CASE("a transfer never goes on with another version") {
  Fleet fleet(large());
  const Served other(large(), {}, {.grpc = true});
  write_sample(other.path, large(), 2);
  auto loading = fleet.load_until_cut(kLargeBytes / 2);
  std::string next = fleet.origin.daemon.address();
  SUBCASE("written in place") { write_sample(fleet.origin.path, large(), 2); }
  SUBCASE("written in place, with the old mtime") {
    const auto modified = fs::last_write_time(fleet.origin.path);
    write_sample(fleet.origin.path, large(), 2);
    fs::last_write_time(fleet.origin.path, modified);
  }
  SUBCASE("replaced while the origin was down") {
    fleet.origin.daemon.stop();
    replace_sample(fleet.origin.path, large(), 2);
    fleet.origin.daemon.start();
  }
  SUBCASE("redeployed, with the old mtime") { redeploy(fleet.origin, 2); }
  SUBCASE("a replica with other contents") { next = other.daemon.address(); }
  fleet.relay.restore(next);
  CHECK_FAILS(loading.get(), changed, "reopen");
  CHECK(are_samples(fleet.open().load(kAsF32), 2));
}

TEST_CASE("an open version outlasts its file, and is let go with its last worker") {
  const Fleet fleet(vectors(4, 1024), kImpatient);
  {
    const Checkpoint first = fleet.open();
    replace_sample(fleet.origin.path, fleet.origin.tensors, 2);
    CHECK(are_samples(fleet.open().load(), 2));
    fs::remove(fleet.origin.path);
    CHECK_FAILS(fleet.open(), checkpoint_not_found, "upstream: ");
    CHECK(eventually([&] { return fleet.origin.daemon.stat("checkpoints") == 1; }));
    CHECK(are_samples(first.load(), 1));
  }
  CHECK(eventually([&] { return fleet.origin.daemon.stat("checkpoints") == 0; }));
  CHECK(eventually([&] { return fleet.node.stat("cached_bytes") == 0; }));
}

TEST_CASE("a node takes a new copy for its own only if that has the bytes that it has read") {
  Fleet fleet(vectors(2, 4096));
  const Checkpoint old = fleet.open();
  SUBCASE("the same bytes") {
    const Tensor held = old.get("t1");
    redeploy(fleet.origin, 1);
    CHECK(is_sample(old.get("t0")));
    return;
  }
  SUBCASE("other weights, and nothing was fetched") { redeploy(fleet.origin, 2); }
  SUBCASE("one other bit in what is cached") {
    old.get("t1");
    redeploy(fleet.origin, 1, 100);
  }
  SUBCASE("one other bit in what was streamed") {
    old.stream({.include = {"t1"}}, {[](const auto&) {}, [](std::size_t, auto) {}});
    redeploy(fleet.origin, 1, 100);
  }
  const Checkpoint fresh = fleet.open();
  for (const char* name : {"t0", "t1"}) {
    CHECK((bytes_of(fresh.get(name)) == bytes_of(fleet.origin.open().get(name))));
  }
  CHECK_FAILS(old.get("t0"), changed, "reopen");
}

TEST_CASE("ranks that agree on a version get its very files, or a refusal") {
  Fleet one;
  const Fleet two;
  replicate(one.origin, two.origin);
  const Checkpoint first = one.open();
  const OpenOptions agreed{.version = first.version()};
  SUBCASE("a node of another copy") {
    CHECK_FAILS(two.node.connect().open("model", agreed), changed, "reopen");
    const OpenOptions half{.version = agreed.version.substr(0, agreed.version.find('-'))};
    CHECK_FAILS(two.node.connect().open("model", half), invalid_argument, "Pass all of it");
  }
  SUBCASE("a node that has moved to another copy") {
    redeploy(one.origin, 1);
    CHECK(is_sample(first.get("t0")));
    CHECK_FAILS(one.node.connect().open("model", agreed), changed, "reopen");
  }
  SUBCASE("a node that is offered another copy afterwards") {
    const Checkpoint second = one.node.connect().open("model", agreed);
    CHECK(is_sample(second.get("t0")));
    redeploy(one.origin, 1);
    CHECK_FAILS(second.get("t3", {.dtype = DType::f32}), changed, "reopen");
  }
}

TEST_CASE("a hold outlasts a dropped connection, with no call in between") {
  Fleet fleet;
  std::optional<Checkpoint> model;
  SUBCASE("a node's") { model = fleet.open(); }
  SUBCASE("a client's") {
    model = Client::connect("grpc://" + fleet.relay.address()).open("model");
  }
  const auto holders = [&] { return fleet.origin.daemon.connect().files().at(0).clients; };
  fleet.relay.cut();
  REQUIRE(eventually([&] { return holders() == 0; }));
  fleet.relay.restore(fleet.origin.daemon.address());
  REQUIRE(eventually([&] { return holders() == 1; }));
  replace_sample(fleet.origin.path, fleet.origin.tensors, 2);
  std::this_thread::sleep_for(700ms);  // The origin sweeps meanwhile.
  CHECK(are_samples(model->load(), 1));
}

TEST_CASE("a node passes a variant on") {
  const Fleet fleet;
  write_sample(fleet.origin.root / "m/model.safetensors", fleet.origin.tensors, 1);
  write_sample(fleet.origin.root / "m/model.fp16.safetensors", fleet.origin.tensors, 2);
  const Checkpoint plain = fleet.open("m");
  CHECK(are_samples(fleet.node.connect().open("m", {.variant = "fp16"}).load(), 2));
  CHECK(are_samples(fleet.open("m").load(), 1));
}

TEST_CASE("with the origin down, what is cached works, and the rest fails at one deadline") {
  Fleet fleet(vectors(2, kMiB), {"--upstream-timeout", "2"});
  fleet.open().get("t0");
  fleet.origin.daemon.stop();
  CHECK(is_sample(fleet.open().get("t0")));

  const auto start = std::chrono::steady_clock::now();
  CHECK(four_at_once([&] { return outcome(fleet.open(), "t1", {}) == "unavailable"; }) == 4);
  const std::chrono::duration<double> waited = std::chrono::steady_clock::now() - start;
  CHECK(waited.count() > 1);
  CHECK(waited.count() < 5);
  CHECK_FAILS(fleet.open("other"), unavailable, "upstream: no daemon answers at grpc://");

  fleet.origin.daemon.start();
  CHECK(eventually([&] { return fleet.node.ctl({"ls"}).code == 0; }));
  CHECK(is_sample(fleet.open().get("t1")));
}

TEST_CASE("a worker waits for an origin that is starting, but not past its own deadline") {
  Fleet fleet;
  fleet.origin.daemon.stop();
  const OpenOptions hasty{.call = {.deadline = std::chrono::steady_clock::now() + 100ms}};
  CHECK_FAILS(fleet.node.connect().open("model", hasty), deadline_exceeded, "deadline");
  auto loading = std::async(std::launch::async, [&] { return fleet.open().load(); });
  CHECK(loading.wait_for(300ms) == std::future_status::timeout);
  fleet.origin.daemon.start();
  CHECK(are_samples(loading.get()));
}

TEST_CASE("a node's own roots come before its upstream, and another node can follow it") {
  const Served origin(vectors(2, 8), {}, {.grpc = true});
  write_sample(origin.root / "far.safetensors", origin.tensors, 2);
  const Served middle(vectors(3, 8), with_upstream(origin.daemon.address()), {.grpc = true});
  write_sample(middle.root / "near.safetensors", origin.tensors, 3);
  const Daemon edge(with_upstream(middle.daemon.address()));
  for (const Client& client : {middle.daemon.connect(), edge.connect()}) {
    CHECK(client.open("model").names().size() == 3);
    CHECK(are_samples(client.open("far.safetensors").load(kAsF32), 2));
    CHECK(are_samples(client.open("near.safetensors").load(kAsF32), 3));
    CHECK(client.checkpoints() == Words{"far.safetensors", "near.safetensors"});
    CHECK_FAILS(client.open("none"), checkpoint_not_found, "upstream: \"none\"");
  }
}

TEST_CASE("a loop of upstreams is an error") {
  Relay relay(free_address());
  const Daemon first(with_upstream(relay.address()), {.grpc = true});
  const Daemon second(with_upstream(first.address()), {.grpc = true});
  SUBCASE("of one") { relay.restore(first.address()); }
  SUBCASE("of two") { relay.restore(second.address()); }
  for (const Daemon* daemon : {&first, &second}) {
    CHECK_FAILS(daemon->connect().open("model"), invalid_argument, "loop");
    CHECK_FAILS(daemon->connect().checkpoints(), invalid_argument, "loop");
  }
}

}  // namespace tensord::test
