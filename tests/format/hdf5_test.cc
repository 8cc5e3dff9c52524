// The helper process: how it starts, fails and ends.
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <sstream>
#include <thread>

#include "store/format/shelf.h"
#include "tests/format/fixtures.h"
#include "tests/support/expect.h"

namespace tensord::test {
namespace {

namespace fs = std::filesystem;

/// This process's children, zombies included.
std::vector<pid_t> children() {
  std::vector<pid_t> found;
  for (const auto& process : fs::directory_iterator("/proc")) {
    std::string stat;
    if (!std::getline(std::ifstream(process.path() / "stat"), stat)) continue;
    std::istringstream fields(stat.substr(stat.rfind(')') + 1));
    char state = 0;
    pid_t parent = 0;
    if (fields >> state >> parent && parent == getpid()) found.push_back(std::stoi(stat));
  }
  return found;
}

void end_idle_helpers() {
  while (shelf::take_any("tensord-hdf5")) continue;
}

/// Puts a shell script in the helper's place.
class StandIn {
 public:
  explicit StandIn(const std::string& script) {
    std::ofstream(path_) << "#!/bin/sh\n" << script << "\n";
    fs::permissions(path_, fs::perms::owner_all);
    end_idle_helpers();
    setenv("TENSORD_HDF5_HELPER", path_.c_str(), 1);
  }
  ~StandIn() {
    unsetenv("TENSORD_HDF5_HELPER");
    fs::remove(path_);
  }

 private:
  fs::path path_ = fs::absolute("hdf5-stand-in-" + std::to_string(getpid()));
};

TEST_CASE("libhdf5 stays out of this process") {
  open_fixture("earliest.h5").get({"gzip"});
  CHECK(read_file("/proc/self/maps").find("libhdf5") == std::string::npos);
}

TEST_CASE("attributes and configurations are metadata, and links are aliases") {
  const MemoryCheckpoint checkpoint = open_fixture("earliest.h5");
  const Index& index = checkpoint.index();
  CHECK(index.contents().metadata.at("backend") == "none");
  CHECK(index.original(index.number_of("twin")) == index.number_of("big"));
  CHECK(open_fixture("stored.keras")
            .index()
            .contents()
            .metadata.at("config.json")
            .find("Sequential") != std::string::npos);
}

TEST_CASE("contiguous data needs no helper") {
  const MemoryCheckpoint archive = open_fixture("stored.keras");
  const MemoryCheckpoint file = open_fixture("userblock.h5");
  const StandIn broken("exit 1");
  CHECK(archive.get({"layers.dense.vars.0"}).size() == 40);
  CHECK(file.get({"big"}).size() == 24);
}

TEST_CASE("a bad checksum fails verify, and a slice reads only its own chunks") {
  const MemoryCheckpoint summed =
      open_bytes(replaced(fixture("earliest.h5"), "ZZZZZZZZ", "ZZZZZZZY"));
  CHECK_FAILS(summed.verify(), bad_checkpoint, "summed");

  std::string file = fixture("earliest.h5");
  file[file.find("\x78\x5e") + 20] ^= 1;  // In the first deflated chunk.
  const MemoryCheckpoint checkpoint = open_bytes(file);
  CHECK_FAILS(checkpoint.get({"gzip"}), bad_checkpoint, "libhdf5");
  const Request last{.name = "gzip", .slice = {-1}};
  CHECK(checkpoint.get(last) == open_fixture("earliest.h5").get(last));
}

TEST_CASE("many open files share one helper, which ends when idle") {
  end_idle_helpers();
  std::deque<MemoryCheckpoint> files;
  const std::string bytes = fixture("earliest.h5");
  for (int i = 0; i < 50; ++i) files.emplace_back("file", bytes, fixture).get({"chunked"});
  CHECK(children().size() == 1);
  for (int i = 0; i < 200 && !children().empty(); ++i)
    std::this_thread::sleep_for(shelf::kLife / 20.0);
  CHECK(children().empty());
  CHECK(files.front().get({"chunked"}) == files.back().get({"gzip"}));
}

TEST_CASE("a helper has a cap on memory, and no descriptor but its socket and its file") {
  end_idle_helpers();
  const Fd inheritable(dup(STDIN_FILENO), "dup");
  open_fixture("earliest.h5").get({"gzip"});
  const pid_t helper = children().at(0);
  const fs::directory_iterator descriptors("/proc/" + std::to_string(helper) + "/fd");
  CHECK(std::distance(begin(descriptors), end(descriptors)) == 4);  // With its two outputs.
#ifndef TENSORD_SANITISED
  rlimit memory{};
  REQUIRE(prlimit(helper, RLIMIT_DATA, nullptr, &memory) == 0);
  CHECK(memory.rlim_cur < 200 << 20);
#endif
}

TEST_CASE("a helper that is killed while idle is replaced") {
  end_idle_helpers();
  const MemoryCheckpoint checkpoint = open_fixture("earliest.h5");
  const std::string before = checkpoint.get({"gzip"});
  const pid_t helper = children().at(0);
  kill(helper, SIGKILL);
  siginfo_t ignored;
  waitid(P_PID, helper, &ignored, WEXITED | WNOWAIT);
  CHECK(checkpoint.get({"gzip"}) == before);
  CHECK(children().size() == 1);
}

TEST_CASE("a helper's failure is an error, and leaves no process") {
  const auto fails = [](const std::string& script, ErrorCode code, const char* words) {
    const StandIn stand_in(script);
    expect_error([] { open_fixture("earliest.h5"); }, code, words, __FILE__, __LINE__);
    CHECK(children().empty());
  };
  fails("ulimit -c 0; kill -SEGV $$", ErrorCode::bad_checkpoint, "crashed");
  fails("kill -PROF $$", ErrorCode::limit, "time limit");
  fails("exit 2", ErrorCode::internal, "exited with 2");
  fails("echo utter gibberish >&0; exec cat", ErrorCode::bad_checkpoint, "nonsense");
}

TEST_CASE("a forked child has a helper of its own") {
  const MemoryCheckpoint checkpoint = open_fixture("earliest.h5");
  const std::string wanted = checkpoint.get({"gzip"});
  const std::vector<pid_t> before = children();
  const pid_t child = fork();
  if (child == 0) _exit(checkpoint.get({"gzip"}) == wanted && children().size() == 1 ? 0 : 1);
  int status = -1;
  waitpid(child, &status, 0);
  CHECK(status == 0);
  CHECK(checkpoint.get({"gzip"}) == wanted);
  CHECK(children() == before);
}

}  // namespace
}  // namespace tensord::test
