#pragma once

#include <optional>

#include "tensord/client.h"
#include "tests/support/process.h"
#include "tests/support/sample.h"

namespace tensord::test {

/// ThreadSanitizer cannot see the locks of a gRPC that was built without it. Under it, daemons do
/// not listen, remote() is the local socket, and the tests that are about gRPC are skipped.
#ifdef __SANITIZE_THREAD__
inline constexpr bool kHasGrpc = false;
#else
inline constexpr bool kHasGrpc = true;
#endif

/// The path of a program in the build's bin/, such as "tensorctl".
std::string program(const std::string& name);

/// "127.0.0.1:PORT", for a port that is free now.
std::string free_address();

/// A real tensord-keeper.
class Keeper {
 public:
  Keeper() { start(); }

  /// Returns when it listens.
  void start();
  void stop() { process_.reset(); }

  pid_t pid() const { return process_->pid(); }
  std::string socket() const { return folder_ / "keeper"; }

 private:
  TempDir folder_;
  std::optional<Process> process_;
};

/// A real tensord, on a socket of its own.
class Daemon {
 public:
  struct Options {
    /// Whether it listens on loopback too. Unless `arguments` say otherwise, that is --insecure.
    bool grpc = false;
    /// Runs in the daemon's process, before exec.
    std::function<void()> prepare{};
  };

  /// Returns when it is ready. `arguments` are its roots and flags.
  Daemon(Words arguments, Options options);
  explicit Daemon(Words arguments) : Daemon(std::move(arguments), Options{}) {}

  /// Starts it again, on the same socket and port, after stop.
  void start();
  /// Returns its exit code.
  int stop(int signal = SIGTERM) { return process_->kill(signal); }

  pid_t pid() const { return process_->pid(); }
  bool is_running() { return process_->is_running(); }
  std::string socket() const { return folder_ / "socket"; }
  const std::string& address() const { return address_; }
  std::string local() const { return "unix:" + socket(); }
  std::string remote() const { return kHasGrpc ? "grpc://" + address_ : local(); }

  /// Over the local socket.
  Client connect() const { return Client::connect(local()); }
  std::uint64_t stat(const std::string& name) const;
  Output ctl(Words arguments) const;

  std::string log() const { return read_file(folder_ / "log"); }

 private:
  TempDir folder_;
  std::string address_;
  Words command_;
  std::function<void()> prepare_;
  std::optional<Process> process_;
};

}  // namespace tensord::test
