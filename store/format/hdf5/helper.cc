#include "store/format/hdf5/helper.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <poll.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <filesystem>

#include "store/base/fail.h"
#include "store/base/text.h"
#include "store/format/shelf.h"
#include "store/os/frame.h"

namespace tensord::hdf5 {
namespace {

constexpr const char* kProgram = "tensord-hdf5";
constexpr const char* kProgramVariable = "TENSORD_HDF5_HELPER";
/// How long to wait for a reply. The helper limits its own processor time, so this matters only if
/// it is stopped or waits on a disk.
constexpr std::chrono::seconds kMaxSilence{120};
/// The size under which an idle helper is put on the shelf, so that at most 16 are kept.
constexpr std::uint64_t kHelperBytes = shelf::kCapacityBytes / 16;

/// The folder of the executable or the shared library that this code is linked into.
std::filesystem::path own_folder() {
  Dl_info symbol;
  void* module = nullptr;
  dladdr1(reinterpret_cast<void*>(own_folder), &symbol, &module, RTLD_DL_LINKMAP);
  const char* library = module != nullptr ? static_cast<link_map*>(module)->l_name : "";
  std::error_code ignored;
  return (*library != '\0' ? std::filesystem::weakly_canonical(library, ignored)
                           : std::filesystem::read_symlink("/proc/self/exe", ignored))
      .parent_path();
}

std::string find_program() {
  if (const char* chosen = secure_getenv(kProgramVariable)) return chosen;
  static const std::filesystem::path folder = own_folder();
  // From a wheel, from bin/ or lib/, and from lib/<triplet>/.
  for (const char* way : {".", "../libexec/tensord", "../../libexec/tensord"}) {
    const std::filesystem::path program = folder / way / kProgram;
    if (access(program.c_str(), X_OK) == 0) return program;
  }
  fail(ErrorCode::unsupported,
       "HDF5 needs the program {}, which is neither in {} nor in ../libexec/tensord. Install it "
       "there, or set {} to its path.",
       kProgram, quote(folder.string()), kProgramVariable);
}

/// Starts the program with `socket` as its standard input, and no terminal's signals or output.
pid_t spawn(const Fd& socket) {
  std::string program = find_program();
  std::string flag(kProtocolFlag);
  const std::array<char*, 3> arguments = {program.data(), flag.data(), nullptr};

  const auto check = [&](int error) {
    if (error != 0) fail_system("cannot start " + quote(program), error);
  };
  posix_spawn_file_actions_t actions;
  check(posix_spawn_file_actions_init(&actions));
  const AtExit destroy_actions([&] { posix_spawn_file_actions_destroy(&actions); });
  check(posix_spawn_file_actions_adddup2(&actions, socket.get(), STDIN_FILENO));
  check(posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, "/dev/null", O_WRONLY, 0));
  check(posix_spawn_file_actions_adddup2(&actions, STDOUT_FILENO, STDERR_FILENO));
  posix_spawnattr_t attributes;
  check(posix_spawnattr_init(&attributes));
  const AtExit destroy_attributes([&] { posix_spawnattr_destroy(&attributes); });
  sigset_t signals;
  sigemptyset(&signals);
  check(posix_spawnattr_setsigmask(&attributes, &signals));
  sigfillset(&signals);
  check(posix_spawnattr_setsigdefault(&attributes, &signals));
  check(posix_spawnattr_setflags(
      &attributes, POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF | POSIX_SPAWN_SETPGROUP));
  pid_t pid = 0;
  check(posix_spawn(&pid, program.c_str(), &actions, &attributes, arguments.data(), environ));
  return pid;
}

[[noreturn]] void fail_nonsense() {
  fail(ErrorCode::bad_checkpoint, "the HDF5 helper answered nonsense. The file may be damaged.");
}

/// One running helper process, which ends with this object.
class Helper {
 public:
  Helper() {
    std::array<int, 2> ends{};
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
      fail_system("cannot start the HDF5 helper");
    }
    socket_ = Fd(ends[0]);
    const Fd theirs(ends[1]);
    const timeval interval{1, 0};  // How often a receive looks at the clock.
    if (setsockopt(socket_.get(), SOL_SOCKET, SO_RCVTIMEO, &interval, sizeof(interval)) != 0) {
      fail_system("cannot start the HDF5 helper");
    }
    channel_.emplace(socket_.get(), /*most_descriptors=*/0);
    pid_ = spawn(theirs);
  }
  Helper(const Helper&) = delete;
  Helper& operator=(const Helper&) = delete;
  ~Helper() { end(); }

  /// Whether the process has ended. An idle helper sends nothing, so a readable socket means that
  /// it was closed.
  bool has_gone() const {
    pollfd watched{socket_.get(), POLLIN, 0};
    return poll(&watched, 1, 0) != 0;
  }

  void ask(Kind kind, const Query& query, int descriptor) {
    const std::string message = encode(query);
    Frame call{Frame::Kind::call, static_cast<std::uint8_t>(kind), message};
    call.descriptors.emplace_back(fcntl(descriptor, F_DUPFD_CLOEXEC, 0),
                                  "cannot pass the file to the HDF5 helper");
    try {
      channel_->send(call, [] {});
    } catch (const Disconnected&) {
      lost();
    }
  }

  Frame next() {
    const auto limit = std::chrono::steady_clock::now() + kMaxSilence;
    try {
      return channel_->receive([&] {
        if (std::chrono::steady_clock::now() >= limit) throw Disconnected("it is silent");
      });
    } catch (const Disconnected&) {
      lost();
    } catch (const Error&) {
      fail_nonsense();
    }
  }

 private:
  /// Ends the process and returns its wait status. A forked child leaves its parent's helper alone.
  int end() {
    int status = 0;
    const pid_t pid = std::exchange(pid_, 0);
    // Kill only a child that has not been reaped, because after that its pid may be another
    // process's.
    if (pid != 0 && parent_ == getpid() && waitpid(pid, &status, WNOHANG) == 0) {
      kill(pid, SIGKILL);
      TEMP_FAILURE_RETRY(waitpid(pid, &status, 0));
    }
    return status;
  }

  [[noreturn]] void lost() {
    const bool was_silent = !has_gone();
    const int status = end();
    if (was_silent) {
      fail(ErrorCode::deadline_exceeded, "the HDF5 helper was silent for {} s, the limit",
           kMaxSilence.count());
    }
    if (!WIFSIGNALED(status)) {
      fail(ErrorCode::internal, "{} exited with {}. Is it of this version, with libhdf5 installed?",
           kProgram, WEXITSTATUS(status));
    }
    if (WTERMSIG(status) == SIGPROF) {
      fail(ErrorCode::limit, "libhdf5 passed its time limit on it. The file is probably damaged.");
    }
    fail(ErrorCode::bad_checkpoint, "libhdf5 crashed on it (signal {}). The file may be damaged.",
         WTERMSIG(status));
  }

  Fd socket_;
  std::optional<FrameChannel> channel_;
  pid_t pid_ = 0;
  pid_t parent_ = getpid();
};

/// Makes a call, and passes each reply to `visit`. Throws the error that the helper reports.
void converse(Kind kind, const Query& query, int descriptor, const OnReply& visit) {
  auto helper = shelf::take<Helper>(kProgram);
  if (!helper || helper->has_gone()) helper = std::make_shared<Helper>();
  helper->ask(kind, query, descriptor);
  for (Frame frame; (frame = helper->next()).kind != Frame::Kind::end;) {
    if (frame.kind == Frame::Kind::error) fail(frame.error_code(), "{}", printable(frame.message));
    visit(static_cast<Kind>(frame.code), frame.message);
  }
  shelf::put(kProgram, std::move(helper), kHelperBytes);
}

}  // namespace

void list_file(int descriptor, const Place& place, const OnReply& visit) {
  converse(Kind::list, {place}, descriptor, visit);
}

void read_box(int descriptor, const Query& query, std::span<std::byte> out) {
  converse(Kind::read, query, descriptor, [&](Kind kind, std::string_view payload) {
    if (kind != Kind::data || payload.size() > out.size()) fail_nonsense();
    std::ranges::copy(std::as_bytes(std::span(payload)), out.begin());
    out = out.subspan(payload.size());
  });
  if (!out.empty()) fail_nonsense();
}

}  // namespace tensord::hdf5
