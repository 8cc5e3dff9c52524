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
#include <bit>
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
/// A helper with its file open, and the descriptors that starting and calling it take.
constexpr Amount kHelperSize{8 << 20, 2};
/// libhdf5's cache of metadata, which a listing fills, or the bookmarks in a deflated file.
constexpr std::uint64_t kWalkBytes = 16 << 20;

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
  explicit Helper(std::uint64_t work_bytes)
      : reservation_(Expense::decoders, kHelperSize + bytes_amount(work_bytes)) {
    std::array<int, 2> ends{};
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
      fail_system("cannot start the HDF5 helper");
    }
    socket_ = Fd(ends[0]);
    const Fd theirs(ends[1]);
    const timeval interval{0, std::chrono::microseconds(kPollInterval).count()};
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

  Amount size() const { return reservation_.amount(); }

  /// How much it may take beyond itself. That only grows, since its heap may not shrink.
  std::uint64_t work_bytes() const { return (size() - kHelperSize).bytes; }
  bool try_to_allow(std::uint64_t bytes) {
    return bytes <= work_bytes() || reservation_.try_grow(bytes_amount(bytes - work_bytes()));
  }

  void ask(Kind kind, const Query& query, int descriptor) {
    const std::string message = encode(query);
    Frame call{Frame::Kind::call, static_cast<std::uint8_t>(kind), message};
    call.descriptors.push_back(Fd::duplicate(descriptor));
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
        poll_thread();
        if (std::chrono::steady_clock::now() >= limit) throw Disconnected("it is silent");
      });
    } catch (const Disconnected&) {
      lost();
    } catch (const Error& error) {
      if (error.code() != ErrorCode::invalid_argument) throw;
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
    if (WTERMSIG(status) == SIGKILL) {
      fail(ErrorCode::out_of_memory, "the HDF5 helper was killed, probably for lack of memory");
    }
    fail(ErrorCode::bad_checkpoint, "libhdf5 crashed on it (signal {}). The file may be damaged.",
         WTERMSIG(status));
  }

  Reservation reservation_;
  Fd socket_;
  std::optional<FrameChannel> channel_;
  pid_t pid_ = 0;
  pid_t parent_ = getpid();
};

std::shared_ptr<Helper> idle_helper() {
  auto helper = shelf::take<Helper>(kProgram);
  return helper && !helper->has_gone() ? helper : nullptr;
}

/// Makes a call, and passes each reply to `visit`. Throws the error that the helper reports.
void converse(std::shared_ptr<Helper> helper, std::uint64_t work_bytes, Kind kind,
              const Query& query, int descriptor, const OnReply& visit) {
  if (query.place.is_deflated != 0) work_bytes += kWalkBytes;
  // One that must wait for more memory first gives up what it has, or all might wait for each
  // other.
  if (helper && !helper->try_to_allow(work_bytes)) helper.reset();
  if (!helper) helper = std::make_shared<Helper>(work_bytes);
  helper->ask(kind, query, descriptor);
  for (Frame frame; (frame = helper->next()).kind != Frame::Kind::end;) {
    if (frame.kind == Frame::Kind::error) fail(frame.error_code(), "{}", printable(frame.message));
    visit(static_cast<Kind>(frame.code), frame.message);
  }
  shelf::put(kProgram, helper, helper->size());
}

}  // namespace

void list_file(int descriptor, const Place& place, const OnReply& visit) {
  converse(idle_helper(), kWalkBytes, Kind::list, {place}, descriptor, visit);
}

void read_box(int descriptor, Query query, const Chunking& chunking, std::span<std::byte> out) {
  // The reply is in the helper, in the socket and here.
  const std::uint64_t reply_bytes = 3 * std::min<std::uint64_t>(out.size(), kMaxPayloadBytes);
  std::shared_ptr<Helper> helper = idle_helper();
  // A cache only saves time, so it takes no more than half of the memory that is free.
  const std::uint64_t free =
      ledger().room(Expense::read_ahead) + (helper ? helper->work_bytes() : 0);
  query.cache_bytes =
      std::min(chunking.row_bytes, std::max(chunking.chunk_bytes, std::bit_floor(free / 2)));
  const std::uint64_t work_bytes = reply_bytes + chunking.memory_bytes(query.cache_bytes);
  converse(std::move(helper), work_bytes, Kind::read, query, descriptor,
           [&](Kind kind, std::string_view payload) {
             if (kind != Kind::data || payload.size() > out.size()) fail_nonsense();
             std::ranges::copy(std::as_bytes(std::span(payload)), out.begin());
             out = out.subspan(payload.size());
           });
  if (!out.empty()) fail_nonsense();
}

}  // namespace tensord::hdf5
