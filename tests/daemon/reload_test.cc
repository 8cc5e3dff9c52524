// Changing the config, the tokens and the certificates of a daemon that runs.
#include <fmt/core.h>

#include <thread>

#include "tests/daemon/served.h"

namespace tensord::test {
namespace {

namespace fs = std::filesystem;

struct Configured {
  Configured() {
    for (const char* name : {"a/first", "b/second"}) write_sample(folder / name, vectors(2, kMiB));
  }

  /// "@" stands for the folder.
  void configure(std::string text) const {
    for (std::size_t at = 0; (at = text.find('@')) != std::string::npos;)
      text.replace(at, 1, folder.path());
    write_file(folder / "config", text);
  }

  const TempDir folder;
  const Words flags{"--config", folder / "config"};
};

bool admits(const ConnectOptions& options) try {
  Client::connect(options);
  return true;
} catch (const Error&) {
  return false;
}

}  // namespace

TEST_CASE_FIXTURE(Configured, "a reload changes the roots, the budget, the pins and the log") {
  configure("roots = ['@/a']\npin = ['first']");
  Daemon daemon(flags);
  const Client client = daemon.connect();
  CHECK(daemon.stat("pinned_bytes") == 4 * kMiB);
  CHECK_FAILS(client.open("second"), checkpoint_not_found, "second");

  configure(
      "roots = ['@/a', '@/b']\npin = ['second:f32']\ncache-size = '9MiB'\nlog-level = 'debug'");
  SUBCASE("by a signal") { kill(daemon.pid(), SIGHUP); }
  SUBCASE("by tensorctl") { CHECK(daemon.ctl({"reload"}).out == "reloaded\n"); }
  CHECK(eventually([&] { return daemon.stat("pinned_bytes") == 8 * kMiB; }));
  CHECK(daemon.stat("budget_bytes") == 9 * kMiB);
  CHECK(daemon.stat("cached_bytes") == 8 * kMiB);
  CHECK(are_samples(client.open("second").load(kAsF32)));
  CHECK(eventually([&] { return daemon.log().find("Fetch for") != std::string::npos; }));

  configure("roots = ['@/a']\nmax-idle-files = 3");
  CHECK(client.reload() ==
        Words{"the new value of max-idle-files takes effect at the next restart"});
}

TEST_CASE_FIXTURE(Configured, "a bad config changes nothing, and says why") {
  configure("roots = ['@/a']\ncache-size = '1GiB'");
  Daemon daemon(flags);
  for (const auto& [text, words] : std::map<std::string, std::string>{
           {"roots = ['@/b']\ncache-size = 2GiB", "line 2"},
           {"roots = ['@/b', '@/missing']\ncache-size = '2GiB'", "missing"},
           {"roots = ['@/b']\ncache_size = '2GiB'", "unknown key"},
           {"roots = ['@/b']\nlisten = '127.0.0.1:1'\ninsecure = true", "only a restart"},
           {"", "name a file or a folder"}}) {
    configure(text);
    CHECK_FAILS(daemon.connect().reload(), invalid_argument, words);
  }
  kill(daemon.pid(), SIGHUP);
  CHECK(eventually(
      [&] { return daemon.log().find("error   the config is not") != std::string::npos; }));
  CHECK(daemon.stat("budget_bytes") == 1024 * kMiB);
  CHECK(is_sample(daemon.connect().open("first").get("t0")));
}

TEST_CASE_FIXTURE(Configured, "a root that is removed admits nobody, by any way") {
  configure("roots = ['@/a', '@/b']");
  fs::create_symlink(folder / "b/second", folder / "a/link");
  write_sample(folder / "a/deleted", vectors(1, 8));
  const Daemon daemon(flags);
  const Client client = daemon.connect();
  const Checkpoint second = client.load("second", "alias");
  const Checkpoint linked = client.open("link");
  const Checkpoint deleted = client.open("deleted");
  client.pin("second");
  const Tensor held = second.get("t0");
  fs::remove(folder / "a/deleted");

  configure("roots = ['@/a']");
  client.reload();
  CHECK_FAILS(second.get("t0"), permission_denied, "outside the daemon's roots");
  CHECK_FAILS(linked.get("t0"), checkpoint_not_found, "leads outside");
  CHECK_FAILS(client.open("alias"), checkpoint_not_found, "alias");
  CHECK(eventually([&] { return daemon.stat("pinned_bytes") == 0; }));
  CHECK(is_sample(held));
  CHECK(is_sample(deleted.get("t0")));
}

TEST_CASE_FIXTURE(Configured,
                  "tokens are taken up by a reload, or by themselves" * doctest::skip(!kHasGrpc)) {
  for (const char* name : {"one", "two", "three"}) write_file(folder / name, name);
  write_file(folder / "token", "one");
  configure("roots = ['@/a']\nadmin-token-file = '@/two'");
  const Daemon daemon({"--config", folder / "config", "--token-file", folder / "token"},
                      {.grpc = true});
  const auto with = [&](const char* file) {
    return ConnectOptions{.endpoint = daemon.remote(), .token_file = folder / file};
  };
  const Client admin = Client::connect(with("two"));
  const Client renewed = Client::connect(with("token"));
  CHECK_FAILS(renewed.reload(), permission_denied, "administrators");
  configure("roots = ['@/a']");
  admin.reload();
  CHECK_FAILS(admin.stats(), unauthenticated, "token");

  write_file(folder / "token", "");
  CHECK_FAILS(daemon.connect().reload(), invalid_argument, "token");
  CHECK(admits(with("one")));
  write_file(folder / "token", "three");
  CHECK(eventually([&] { return admits(with("three")); }));
  CHECK(!admits(with("one")));
  CHECK(is_sample(renewed.open("first").get("t0")));
}

TEST_CASE_FIXTURE(Configured,
                  "a renewed certificate is taken up once it is whole" * doctest::skip(!kHasGrpc)) {
  for (const char* name : {"old", "new"}) make_certificate(folder / name);
  const auto install = [&](const std::string& name, const std::string& ending) {
    write_file(folder / ("live" + ending), read_file(folder / (name + ending)));
  };
  for (const char* ending : {".pem", ".key"}) install("old", ending);
  const Daemon daemon({folder / "a", "--tls-cert", folder / "live.pem", "--tls-key",
                       folder / "live.key", "--tls-client-ca", folder / "live.pem"},
                      {.grpc = true});
  const auto with = [&](const std::string& name) {
    return ConnectOptions{.endpoint = "grpcs://" + daemon.address(),
                          .tls_ca = folder / (name + ".pem"),
                          .tls_cert = folder / (name + ".pem"),
                          .tls_key = folder / (name + ".key")};
  };
  install("new", ".pem");
  CHECK(
      eventually([&] { return daemon.log().find("that certificate's key") != std::string::npos; }));
  CHECK(admits(with("old")));
  install("new", ".key");
  CHECK(eventually([&] { return daemon.log().find("took up renewed") != std::string::npos; }));
  CHECK(eventually([&] {
    std::this_thread::sleep_for(std::chrono::milliseconds(500));  // gRPC logs each failure.
    return admits(with("new"));
  }));
  ConnectOptions old_client = with("old");
  old_client.tls_ca = folder / "new.pem";
  CHECK(!admits(old_client));
}

}  // namespace tensord::test
