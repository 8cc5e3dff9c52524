// "tensorctl run". It becomes the command, so signals and the exit status need no passing on.
#include <fcntl.h>
#include <fmt/core.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <thread>

#include "client/cli/arguments.h"
#include "proto/address.h"
#include "store/base/fail.h"
#include "store/base/text.h"
#include "store/os/fd.h"

namespace tensord::cli {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

fs::path own_folder() { return fs::read_symlink("/proc/self/exe").parent_path(); }

void set_variable(const char* name, const std::string& value) {
  if (!value.empty()) setenv(name, value.c_str(), /*overwrite=*/1);
}

[[noreturn]] void execute(std::vector<std::string> words) {
  std::vector<char*> pointers(words.size() + 1);
  std::ranges::transform(words, pointers.begin(), [](std::string& word) { return word.data(); });
  execvp(pointers[0], pointers.data());
  const int failure = errno;
  fmt::print(stderr, "tensorctl: cannot run {}: {}\n", quote(words[0]),
             std::generic_category().message(failure));
  _exit(failure == ENOENT ? 127 : 126);  // As a shell does.
}

/// Has every Python that starts from here import the package's sitecustomize.
void put_patch_on_path() {
  // From a wheel, and from bin/.
  for (const char* way : {"_site", "../share/tensord/site"}) {
    const fs::path folder = (own_folder() / way).lexically_normal();
    if (!fs::exists(folder / "sitecustomize.py")) continue;
    const char* earlier = std::getenv("PYTHONPATH");
    const bool has_earlier = earlier != nullptr && *earlier != '\0';
    return set_variable("PYTHONPATH",
                        has_earlier ? folder.native() + ':' + earlier : folder.native());
  }
  fail(ErrorCode::unsupported, "../share/tensord/site is missing from {}. Install tensord again.",
       quote(own_folder().native()));
}

/// A connection that is never used. A daemon on demand stays while any process has it.
Fd tether(const fs::path& socket_file) {
  const Fd socket(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0),
                  "cannot create a socket");
  const sockaddr_un address = socket_address(socket_file);
  if (connect(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof(address)) != 0) {
    return {};
  }
  constexpr int kAboveShellScripts = 63;
  return {fcntl(socket.get(), F_DUPFD, kAboveShellScripts), "cannot keep the connection"};
}

/// Whether a daemon is there, and will serve this user.
bool answers(const ConnectOptions& options) try {
  Client::connect(options);
  return true;
} catch (const Error& error) {
  if (error.code() != ErrorCode::unavailable && error.code() != ErrorCode::permission_denied) throw;
  return false;
}

/// Starts a daemon that belongs to no terminal, and is no child of the command. Returns a pipe that
/// hangs up when it has exited.
Fd spawn_daemon(const fs::path& socket, const fs::path& log, bool with_gpus) {
  std::vector<std::string> words{own_folder() / "tensord", "--on-demand", "--socket", socket};
  if (with_gpus) words.emplace_back("--gpu=all");
  const Fd nothing(open("/dev/null", O_RDONLY | O_CLOEXEC), "cannot open /dev/null");
  const Fd output(open(log.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_APPEND | O_CLOEXEC, 0600),
                  "cannot create " + quote(log.native()));
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) fail_system("cannot start a daemon");
  Fd watched(ends[0]);
  const Fd kept(ends[1]);
  const pid_t child = fork();
  if (child < 0) fail_system("cannot start a daemon");
  if (child == 0) {
    if (setsid() < 0 || fork() != 0 || chdir("/") != 0) _exit(0);
    dup2(nothing.get(), STDIN_FILENO);
    dup2(kept.get(), STDOUT_FILENO);
    dup2(output.get(), STDERR_FILENO);
    closefrom(STDERR_FILENO + 1);
    unsetenv("CUDA_VISIBLE_DEVICES");  // The next command may be given other GPUs.
    execute(words);
  }
  waitpid(child, nullptr, 0);
  return watched;
}

/// Returns a tether to this user's daemon on demand, which it starts if need be.
Fd reach_own_daemon(bool with_gpus) {
  const fs::path socket = claim_socket_folder(on_demand_sockets());
  const fs::path log = fs::path(socket).replace_extension("log");
  const ConnectOptions options{"unix:" + socket.native(), 0ms};
  const auto deadline = std::chrono::steady_clock::now() + 10s;
  Fd daemon;
  while (std::chrono::steady_clock::now() < deadline) {
    // Connections are accepted in order, so a daemon that answers has counted the tether.
    if (Fd kept = tether(socket); kept && answers(options)) {
      set_variable("TENSORD_ENDPOINT", options.endpoint);
      return kept;
    }
    // One exits at once if another is starting, or has not yet finished stopping.
    pollfd exit{daemon.get(), 0, 0};
    if (daemon && poll(&exit, 1, 5) == 0) continue;
    if (daemon) std::this_thread::sleep_for(200ms);
    daemon = daemon ? Fd() : spawn_daemon(socket, log, with_gpus);
  }
  fail(ErrorCode::unavailable, "cannot start a daemon: {}", printable(trim(read_file(log))));
}

Fd reach_daemon(const ConnectOptions& options, bool with_gpus) {
  Fd kept;
  for (const fs::path& socket : on_demand_sockets()) {
    if (!kept && socket.native().size() < sizeof(sockaddr_un::sun_path)) kept = tether(socket);
  }
  if (answers(options)) return kept;
  if (const char* named = std::getenv("TENSORD_ENDPOINT"); named != nullptr && *named != '\0') {
    fmt::print(stderr, "tensorctl: {} does not answer, so the command gets a daemon of its own\n",
               quote(named));
  }
  try {
    return reach_own_daemon(with_gpus);
  } catch (const Error& failure) {
    fmt::print(stderr, "tensorctl: {}\n", failure.what());
    return {};  // The command still runs, with weights of its own.
  }
}

}  // namespace

void run_patched(const Arguments& arguments) {
  const ConnectOptions& options = arguments.connect;
  set_variable("TENSORD_ENDPOINT", options.endpoint);
  set_variable("TENSORD_TOKEN_FILE", options.token_file);
  set_variable("TENSORD_TLS_CA", options.tls_ca);
  set_variable("TENSORD_TLS_CERT", options.tls_cert);
  set_variable("TENSORD_TLS_KEY", options.tls_key);
  if (options.wait) set_variable("TENSORD_WAIT", fmt::format("{}", *options.wait / 1.0s));
  if (arguments.share_gpu) set_variable("TENSORD_SHARE_GPU", "1");
  put_patch_on_path();
  const Fd kept = reach_daemon(options, arguments.share_gpu);
  execute(arguments.program);
}

}  // namespace tensord::cli
