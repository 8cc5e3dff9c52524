#include "tests/support/process.h"

#include <fcntl.h>
#include <grp.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <filesystem>
#include <fstream>
#include <future>
#include <sstream>
#include <thread>

#include "store/base/fail.h"
#include "store/os/holds.h"

namespace tensord::test {

Process::Process(const std::function<void()>& body) {
  std::fflush(nullptr);
  pid_ = fork();
  if (pid_ < 0) fail_system("cannot fork");
  if (pid_ > 0) return;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  for (const int signal : {SIGTERM, SIGINT, SIGSEGV, SIGABRT}) std::signal(signal, SIG_DFL);
  try {
    body();
  } catch (const std::exception& error) {
    fmt::print(stderr, "child {}: {}\n", getpid(), error.what());
    _exit(1);
  }
  std::fflush(nullptr);
  _exit(0);
}

bool Process::reap(int flags) {
  int status = 0;
  if (pid_ > 0 && status_ < 0 && TEMP_FAILURE_RETRY(waitpid(pid_, &status, flags)) == pid_) {
    status_ = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
  }
  return pid_ == 0 || status_ >= 0;
}

bool Process::is_running() { return !reap(WNOHANG); }

int Process::wait() {
  reap(0);
  return status_;
}

int Process::kill(int signal) {
  if (is_running()) ::kill(pid_, signal);
  return wait();
}

void exec(const Words& command, const std::function<void()>& prepare) {
  std::vector<char*> words;
  for (const std::string& word : command) words.push_back(const_cast<char*>(word.c_str()));
  words.push_back(nullptr);
  const Fd program(command[0].starts_with('/') ? open(words[0], O_PATH | O_CLOEXEC) : -1);
  if (prepare) prepare();
  program ? fexecve(program.get(), words.data(), environ) : execvp(words[0], words.data());
  fail_system("cannot run " + command[0]);
}

Output run(const Words& command, const std::function<void()>& prepare) {
  const Fd out = make_memory_file("out", 0);
  const Fd err = make_memory_file("err", 0);
  const int code = Process([&] {
                     dup2(out.get(), STDOUT_FILENO);
                     dup2(err.get(), STDERR_FILENO);
                     exec(command, prepare);
                   }).wait();
  return {code, read_file(out.proc_path()), read_file(err.proc_path())};
}

Baton::Baton() : parent_(getpid()) {
  std::array<int, 2> ends{-1, -1};
  socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data());
  parent_end_ = Fd(ends[0], "cannot make a socket pair");
  child_end_ = Fd(ends[1]);
}

const Fd& Baton::own_end() const { return getpid() == parent_ ? parent_end_ : child_end_; }

void Baton::pass(std::uint64_t number) const {
  require(write(own_end().get(), &number, sizeof(number)) > 0, "the baton is passed");
}

bool Baton::is_waiting(int milliseconds) const {
  pollfd watched{own_end().get(), POLLIN, 0};
  return TEMP_FAILURE_RETRY(poll(&watched, 1, milliseconds)) == 1;
}

std::uint64_t Baton::take() const {
  std::uint64_t number = 0;
  require(is_waiting(60'000) && read(own_end().get(), &number, sizeof(number)) > 0,
          "the baton comes back");
  return number;
}

bool eventually(const std::function<bool()>& condition, std::chrono::seconds limit) {
  const auto deadline = std::chrono::steady_clock::now() + limit;
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
  return true;
}

void at_once(int count, const std::function<void(int)>& work) {
  std::vector<std::future<void>> threads(count);
  for (int i = 0; i < count; ++i) threads[i] = std::async(std::launch::async, work, i);
  for (auto& thread : threads) thread.get();
}

void require(bool condition, const std::string& what) {
  if (!condition) throw std::runtime_error("expected that " + what);
}

std::uint64_t memory_of(pid_t pid, const std::string& field, const std::string& file) {
  const std::string text = read_file(fmt::format("/proc/{}/{}", pid, file));
  const std::size_t at = text.find('\n' + field + ':');
  require(at != std::string::npos, file + " has " + field);
  return std::stoull(text.substr(at + field.size() + 2)) << 10;
}

std::size_t descriptors_of(pid_t pid) {
  return std::distance(std::filesystem::directory_iterator(fmt::format("/proc/{}/fd", pid)), {});
}

std::chrono::nanoseconds processor_time_of(pid_t pid) {
  clockid_t clock{};
  timespec time{};
  require(clock_getcpuclockid(pid, &clock) == 0 && clock_gettime(clock, &time) == 0,
          "the process has a clock");
  return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

std::size_t mappings_of(pid_t pid, const std::string& text) {
  std::ifstream maps(fmt::format("/proc/{}/maps", pid));
  std::size_t count = 0;
  for (std::string line; std::getline(maps, line);) {
    count += line.find(text) == std::string::npos ? 0 : 1;
  }
  return count;
}

void become(uid_t user, gid_t group, const std::vector<gid_t>& supplementary) {
  require(setgroups(supplementary.size(), supplementary.data()) == 0 && setgid(group) == 0 &&
              setuid(user) == 0,
          "root can change its user");
  prctl(PR_SET_PDEATHSIG, SIGKILL);  // The change has cleared it.
}

void limit_descriptors(std::uint64_t most) {
  const rlimit limit{most, most};
  require(setrlimit(RLIMIT_NOFILE, &limit) == 0, "the limit on descriptors can be lowered");
}

}  // namespace tensord::test
