// Workers and daemons that start, fork, misbehave and die.
#include <unistd.h>

#include <future>
#include <thread>

#include "tests/daemon/raw_client.h"
#include "tests/daemon/served.h"

namespace tensord::test {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

TEST_CASE("SIGTERM stops the daemon cleanly, with clients connected") {
  Served served(vectors(1, 8), {}, {.grpc = true});
  const Checkpoint local = served.open();
  const Checkpoint remote = Client::connect(served.daemon.remote()).open("model");
  CHECK(served.daemon.stop() == 0);
  CHECK(!fs::exists(served.daemon.socket()));
  CHECK_FAILS(served.open(), unavailable, served.daemon.socket());
}

TEST_CASE("a stale socket is replaced, and a live socket or port, or another file, is not") {
  Served served(vectors(1, 8), {}, {.grpc = true});
  served.daemon.stop(SIGKILL);
  REQUIRE(fs::exists(served.daemon.socket()));
  served.daemon.start();
  const auto refusal = [&](Words flags) {
    flags.insert(flags.begin(), {program("tensord"), served.path});
    const Output output = run(flags);
    CHECK(output.code == 1);
    return output.err;
  };
  CHECK_SAYS(refusal({"--socket", served.daemon.socket()}), "already serving");
  if (kHasGrpc) {
    CHECK_SAYS(
        refusal({"--socket", served.root / "s", "--listen", served.daemon.address(), "--insecure"}),
        "in use");
  }
  CHECK_SAYS(refusal({"--socket", served.path}), "is no socket");
  CHECK_SAYS(refusal({"--socket", served.root / "s", served.root / "absent"}), "No such file");
  CHECK(is_sample(served.open().get("t0")));
}

TEST_CASE("with no flags, a user's daemon and its clients find each other") {
  const TempDir runtime;
  fs::permissions(runtime.path(), fs::perms::all);
  write_sample(runtime / "model", vectors(1, 8));
  const auto as_user = [&] {
    setenv("XDG_RUNTIME_DIR", runtime.path().c_str(), 1);
    unsetenv("TENSORD_ENDPOINT");
    if (geteuid() == 0) become(54'321, 54'321);
  };
  Process daemon([&] {
    exec({program("tensord"), runtime / "model", "--log-level", "error"}, as_user);
  });
  REQUIRE(eventually([&] { return fs::exists(runtime / "tensord/tensord.sock"); }));
  CHECK(run({program("tensorctl"), "--wait", "30", "ls"}, as_user).out == "model\n");
  CHECK(fs::status(runtime / "tensord").permissions() == fs::perms::owner_all);
  CHECK(daemon.kill(SIGTERM) == 0);
}

TEST_CASE("a worker that is killed at any point leaves no hold") {
  const Served served(vectors(8, 2 * kMiB));
  const std::size_t descriptors = descriptors_of(served.daemon.pid());
  for (int round = 0; round < 30; ++round) {
    Process worker([&] {
      const auto tensors = served.open().load(kAsF32);
      pause();
    });
    std::this_thread::sleep_for(round * round * 60us);
    worker.kill();
    CHECK(eventually([&] {
      served.daemon.connect().evict();
      return served.daemon.stat("cached_bytes") == 0;
    }));
  }
  CHECK(are_samples(served.open().load(kAsF32)));
  CHECK(eventually([&] {
    served.daemon.connect().unload("model");
    return descriptors_of(served.daemon.pid()) <= descriptors + 2;
  }));
}

TEST_CASE("a forked child has its own connection, and holds what it inherited") {
  const Served served(vectors(2, 4 * kMiB));
  for (const std::string& endpoint : Words{served.daemon.local(), "embedded:"}) {
    const Checkpoint checkpoint = Client::connect(endpoint).open(served.path);
    std::optional<Tensor> tensor = checkpoint.get("t0");
    const Baton baton;
    Process child([&] {
      baton.take();
      require(is_sample(*tensor), "the inherited tensor is right");
      for (int i = 0; i < 20; ++i)
        require(is_sample(checkpoint.get("t0", {.slice = {Range{0, 99}}})), "a get works");
    });
    tensor.reset();
    CHECK(served.daemon.stat("held_bytes") == (endpoint == "embedded:" ? 0 : 8 * kMiB));
    baton.pass();
    for (int i = 0; i < 20; ++i) CHECK(checkpoint.get("t1", {.slice = {i}}).name() == "t1");
    CHECK(child.wait() == 0);
    CHECK(served.daemon.stat("held_bytes") == 0);
  }
}

TEST_CASE("gRPC in a forked child throws, and does not hang" * doctest::skip(!kHasGrpc)) {
  const Served served(vectors(1, 8), {}, {.grpc = true});
  std::optional<Checkpoint> checkpoint = Client::connect(served.daemon.remote()).open("model");
  CHECK(Process([&] {
          try {
            checkpoint->get("t0");
          } catch (const Error& error) {
            checkpoint.reset();
            return require(error.code() == ErrorCode::unsupported, "the error is the fork's");
          }
          require(false, "the get throws");
        }).wait() == 0);
  CHECK(is_sample(checkpoint->get("t0")));
}

TEST_CASE("clients outlive a killed daemon, and go on when it is back") {
  Served served(vectors(3, 1024), {}, {.grpc = true});
  for (const std::string& endpoint : {served.daemon.local(), served.daemon.remote()}) {
    write_sample(served.path, served.tensors);
    write_sample(served.root / "other", served.tensors);
    const Client client = Client::connect(endpoint);
    const Checkpoint same = client.open("model");
    const Checkpoint replaced = client.open("other");
    const Tensor held = same.get("t0");
    served.daemon.stop(SIGKILL);
    CHECK_FAILS(same.get("t1"), unavailable, "no daemon answers");
    replace_sample(served.root / "other", served.tensors, 2);
    served.daemon.start();
    CHECK((is_sample(held) && is_sample(same.get("t1"))));
    CHECK_FAILS(replaced.get("t1"), changed, "changed, reopen");

    // Nothing fails if no call falls into the gap, and the new daemon keeps the version too.
    served.daemon.stop(SIGKILL);
    served.daemon.start();
    CHECK(is_sample(same.get("t1")));
    fs::remove(served.path);
    std::this_thread::sleep_for(700ms);
    CHECK(is_sample(same.get("t2")));
  }
}

TEST_CASE("a client can wait for a daemon that is still starting") {
  Served served(vectors(1, 8), {}, {.grpc = true});
  for (const std::string& endpoint : {served.daemon.local(), served.daemon.remote()}) {
    served.daemon.stop();
    CHECK_FAILS(Client::connect({.endpoint = endpoint, .wait = 50ms}), unavailable, "no daemon");
    auto waiting = std::async(std::launch::async, [&] {
      return Client::connect({.endpoint = endpoint, .wait = 60s}).open("model").get("t0");
    });
    std::this_thread::sleep_for(100ms);
    served.daemon.start();
    CHECK(is_sample(waiting.get()));
  }
}

TEST_CASE("a worker that breaks the protocol harms no other") {
  Served served(vectors(2, 1024));
  const Checkpoint bystander = served.open();
  CHECK(are_samples(bystander.load()));
  const std::size_t descriptors = descriptors_of(served.daemon.pid());
  {
    RawClient raw(served.daemon.socket());
    SUBCASE("garbage") {
      raw.send_bytes("GET / HTTP/1.1\r\n\r\n");
      CHECK_SAYS(raw.receive().message, "does not speak");
    }
    SUBCASE("an oversized frame") {
      raw.send_bytes({"\xd1\0\1\0\xff\xff\xff\xff\0\0\0\0", 12});
      CHECK_SAYS(raw.receive().message, "the limit is");
    }
    SUBCASE("half a frame") { raw.send_bytes({"\xd1\0\1\0\xff\0\0\0\0\0\0\0abc", 15}); }
    SUBCASE("a call that is no message") {
      raw.send({Frame::Kind::call, 1, "\xff\xff\xff"});
      CHECK_SAYS(raw.receive().message, "is no tensord.v1.FetchRequest");
    }
    SUBCASE("too many items") {
      std::string items;
      for (int i = 0; i < 1'100'000; ++i) items.append("\x1a\0", 2);
      raw.send({Frame::Kind::call, 1, items});
      CHECK_SAYS(raw.receive().message, "1,000,000 tensors");
      // Inside a DigestRequest, in two fields of 1,100,000 bytes that the parser would merge.
      const std::string half = "\x0a\xe0\x91\x43" + items.substr(0, 1'100'000);
      raw.send({Frame::Kind::call, std::uint8_t(Method::digest), half + half});
      CHECK_SAYS(raw.receive().message, "1,000,000 tensors");
    }
    SUBCASE("stray descriptors") {
      Frame frame{Frame::Kind::call, 1};
      for (int i = 0; i < 60; ++i) frame.descriptors.emplace_back(dup(STDERR_FILENO));
      raw.send(frame);
      CHECK(raw.receive().kind == Frame::Kind::error);
    }
    SUBCASE("it asks and never reads") {
      for (int i = 0; i < 100; ++i) raw.fetch("model", "t0");
      CHECK(eventually([&] { return served.daemon.stat("hits_total") > 60; }));
    }
    CHECK(are_samples(bystander.load()));
  }
  CHECK(eventually([&] { return descriptors_of(served.daemon.pid()) <= descriptors; }));
}

// UBSan needs a pipe of its own to check an object's type, and aborts if it can get none.
TEST_CASE("running out of descriptors fails a request, not the daemon" *
          doctest::skip(kIsSanitised)) {
  const Served served(vectors(1, 4096), {}, {.prepare = [] { limit_descriptors(64); }});
  const Checkpoint checkpoint = served.open();
  {
    std::vector<Tensor> held;
    const auto hold_many = [&] {
      for (int i = 0; i < 64; ++i)
        held.push_back(checkpoint.get("t0", {.shard = Shard{0, i, 4096}}));
    };
    CHECK_FAILS(hold_many(), limit, "ulimit -n");
    std::vector<Client> clients;
    const auto connect_many = [&] {
      for (int i = 0; i < 64; ++i) clients.push_back(served.daemon.connect());
    };
    CHECK_FAILS(connect_many(), limit, "ulimit -n");
  }
  CHECK(eventually([&] { return descriptors_of(served.daemon.pid()) < 52; }));
  CHECK(is_sample(checkpoint.get("t0")));
}

TEST_CASE("a connection past the limit is told so") {
  const Served served(vectors(1, 8), {"--max-connections", "2"});
  const std::vector clients{served.daemon.connect(), served.daemon.connect()};
  CHECK_FAILS(served.daemon.connect(), limit, "--max-connections");
  CHECK(is_sample(clients[1].open("model").get("t0")));
}

TEST_CASE("1,000 local clients are served at once") {
  const int count = kIsSanitised ? 50 : 1000;
  const Served served(vectors(4, 1024));
  const Baton baton;
  std::vector<Process> workers;
  workers.reserve(count);
  for (int i = 0; i < count; ++i) {
    workers.emplace_back([&] {
      const Checkpoint checkpoint = served.open();
      const auto tensors = checkpoint.load(kAsF32);
      baton.pass(are_samples(tensors));
      pause();
    });
  }
  int right = 0;
  for (int i = 0; i < count; ++i) right += static_cast<int>(baton.take());
  CHECK(right == count);
  CHECK(served.daemon.connect().files().at(0).clients == count);
  CHECK(served.daemon.stat("misses_total") == 4);
  CHECK(served.daemon.stat("clients") == count + 1);
}

}  // namespace tensord::test
