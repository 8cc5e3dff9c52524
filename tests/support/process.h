// Child processes, for tests and benchmarks.
#pragma once

#include <sys/types.h>

#include <chrono>
#include <csignal>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "store/os/fd.h"

namespace tensord::test {

/// A sanitiser's own memory and slowness rule out the tests of size and scale.
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
inline constexpr bool kIsSanitised = true;
#else
inline constexpr bool kIsSanitised = false;
#endif

using Words = std::vector<std::string>;

/// A forked child. It is killed when this object, or the thread that made it, ends.
class Process {
 public:
  /// The child exits with 0 if `body` returns, and with 1, after printing why, if it throws.
  explicit Process(const std::function<void()>& body);
  Process(Process&& other) noexcept : pid_(std::exchange(other.pid_, 0)), status_(other.status_) {}
  Process& operator=(Process&&) = delete;
  ~Process() { kill(); }

  pid_t pid() const { return pid_; }
  bool is_running();

  /// The exit code, or 128 plus the signal's number.
  int wait();
  int kill(int signal = SIGKILL);

 private:
  bool reap(int flags);

  pid_t pid_;
  int status_ = -1;
};

/// Replaces this process with a program. `prepare` runs first, and may give up the right to find
/// it.
[[noreturn]] void exec(const Words& command, const std::function<void()>& prepare = {});

struct Output {
  int code;
  std::string out;
  std::string err;
};

Output run(const Words& command, const std::function<void()>& prepare = {});

/// Lets a parent and its child take turns, and pass each other a number.
class Baton {
 public:
  Baton();

  void pass(std::uint64_t number = 0) const;
  /// Throws if nothing comes within a minute.
  std::uint64_t take() const;
  bool is_waiting(int milliseconds = 0) const;

 private:
  const Fd& own_end() const;

  pid_t parent_;
  Fd parent_end_;
  Fd child_end_;
};

/// Whether `condition` comes true within `limit`.
bool eventually(const std::function<bool()>& condition,
                std::chrono::seconds limit = std::chrono::seconds(30));

/// Runs work(0) to work(count - 1), each on a thread, and throws the first failure.
void at_once(int count, const std::function<void(int)>& work);

/// For a child's body, where a test framework's checks would not be seen.
void require(bool condition, const std::string& what);

/// A line of /proc/PID/`file`, such as "VmRSS" in "status", in bytes.
std::uint64_t memory_of(pid_t pid, const std::string& field, const std::string& file = "status");
std::size_t descriptors_of(pid_t pid);

/// What the process has had of the processor so far, its threads that have ended included.
std::chrono::nanoseconds processor_time_of(pid_t pid);

/// The lines of /proc/PID/maps that contain `text`.
std::size_t mappings_of(pid_t pid, const std::string& text = "");

/// Takes on another user and groups, for good. It needs root.
void become(uid_t user, gid_t group, const std::vector<gid_t>& supplementary = {});

void limit_descriptors(std::uint64_t most);

}  // namespace tensord::test
