// tensorctl run, and TENSORD_WAIT. tests/python has what a patched Python does.
#include <unistd.h>

#include <future>
#include <thread>

#include "tests/daemon/served.h"

namespace tensord::test {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

/// A user's runtime folder with no daemon in it.
struct Runtime {
  ~Runtime() {
    CHECK(eventually([&] { return !fs::exists(socket); }));
  }

  void enter() const {
    setenv("XDG_RUNTIME_DIR", folder.path().c_str(), 1);
    setenv("TENSORD_ENDPOINT", ("unix:" + folder / "none").c_str(), 1);
  }

  Output ctl(Words words) const {
    words.insert(words.begin(), program("tensorctl"));
    return run(words, [this] { enter(); });
  }

  const TempDir folder;
  const fs::path socket = folder / "tensord/on-demand.sock";
};

}  // namespace

TEST_CASE_FIXTURE(Runtime, "run becomes its command, with the very arguments") {
  const Served served;
  const auto with_daemon = [&](Words words) {
    words.insert(words.begin(), {"--endpoint", served.daemon.local(), "run"});
    return ctl(words);
  };
  CHECK(with_daemon({"--", "printf", "%s|", "[a,b]", "--json", "--", ""}).out ==
        "[a,b]|--json|--||");
  CHECK(with_daemon({"printf", "%s|", "-x", "--", "y"}).out == "-x|--|y|");
  CHECK(with_daemon({"--", "printenv", "TENSORD_ENDPOINT"}).out == served.daemon.local() + "\n");
  CHECK(with_daemon({"--", "sh", "-c", "exit 42"}).code == 42);
  CHECK(with_daemon({"--", "sh", "-c", "kill -TERM $$"}).code == 128 + SIGTERM);
  CHECK(with_daemon({"--", "no such program"}).code == 127);
  CHECK(with_daemon({"--"}).code == 2);
  CHECK(!fs::exists(socket));
}

TEST_CASE_FIXTURE(Runtime,
                  "with no daemon, runs share one that serves any file and ends after them") {
  const TempDir anywhere;
  write_sample(anywhere / "model", vectors(2, 1024));
  Process sleeper([&] {
    exec({program("tensorctl"), "run", "--", "sleep", "600"}, [&] { enter(); });
  });
  std::array<std::future<Output>, 3> runs;
  for (auto& each : runs) {
    each = std::async(std::launch::async, [&] {
      return ctl({"run", "--", program("tensorctl"), "warm", anywhere / "model"});
    });
  }
  for (auto& each : runs) CHECK_SAYS(each.get().out, "warmed 4.00 KiB");
  CHECK(fs::status(socket).permissions() == (fs::perms::owner_read | fs::perms::owner_write));

  // The command has not used the daemon, but it may yet.
  std::this_thread::sleep_for(7s);
  const Output stats = run({program("tensorctl"), "--json", "stats"}, [&] {
    enter();
    setenv("TENSORD_ENDPOINT", ("unix:" + socket.native()).c_str(), 1);
  });
  CHECK_SAYS(stats.out, R"("decoded_bytes_total":4096)");
  CHECK(sleeper.kill(SIGTERM) == 128 + SIGTERM);
}

TEST_CASE("a daemon on demand admits no group and no remote caller") {
  for (const Words& flags : {Words{"--group", "0"}, Words{"--listen", "127.0.0.1:1"}}) {
    CHECK_SAYS(run({program("tensord"), "--on-demand", flags[0], flags[1]}).err, "this user alone");
  }
}

TEST_CASE("TENSORD_WAIT is how long a client waits, unless the caller says") {
  Served served;
  served.daemon.stop();
  const auto stats = [&](const char* wait, const Words& flags = {}) {
    Words command{program("tensorctl"), "--endpoint", served.daemon.local(), "stats"};
    command.insert(command.end(), flags.begin(), flags.end());
    return run(command, [&] { setenv("TENSORD_WAIT", wait, 1); });
  };
  CHECK_SAYS(stats("soon").err, "TENSORD_WAIT is a number of seconds");
  CHECK_SAYS(stats("600", {"--wait", "0"}).err, "no daemon answers");
  auto waiting = std::async(std::launch::async, [&] { return stats(" 60.5\n"); });
  CHECK(waiting.wait_for(300ms) == std::future_status::timeout);
  served.daemon.start();
  CHECK(waiting.get().code == 0);
}

}  // namespace tensord::test
