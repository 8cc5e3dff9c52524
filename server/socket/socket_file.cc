#include "server/socket/socket_file.h"

#include <fcntl.h>
#include <grp.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <charconv>

#include "proto/address.h"
#include "store/base/fail.h"
#include "store/base/text.h"

namespace tensord {
namespace {

namespace fs = std::filesystem;

fs::path default_path(bool is_for_group) {
  fs::path path = claim_socket_folder(user_sockets());
  const fs::path folder = path.parent_path();
  constexpr fs::perms kEnter = fs::perms::group_exec | fs::perms::others_exec;
  std::error_code error;
  if (is_for_group && (fs::status(folder).permissions() & kEnter) != kEnter) {
    fs::permissions(folder, kEnter, fs::perm_options::add, error);
  }
  if (error) fail_system("cannot let --group into " + quote(folder.native()), error.value());
  return path;
}

Fd make_socket(int flags) {
  return {socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | flags, 0), "cannot create a socket"};
}

[[noreturn]] void refuse_taken(const fs::path& path) {
  fail(ErrorCode::unavailable,
       "another daemon is already serving on {}. Stop it, or choose another socket.",
       quote(path.native()));
}

}  // namespace

SocketFile::SocketFile(const std::string& path, std::optional<gid_t> group)
    : group_(group), path_(path.empty() ? default_path(group.has_value()) : fs::path(path)) {
  const sockaddr_un address = socket_address(path_);
  std::error_code ignored;
  fs::create_directories(path_.parent_path(), ignored);
  const fs::file_status status = fs::symlink_status(path_, ignored);
  if (fs::exists(status) && !fs::is_socket(status)) {
    fail(ErrorCode::invalid_argument, "{} exists and is no socket, so it is left alone",
         quote(path_.native()));
  }
  // The lock settles a race between two daemons that both find the socket stale.
  lock_ = Fd(open(lock_path(path_).c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600),
             "cannot create " + quote(lock_path(path_)));
  if (flock(lock_.get(), LOCK_EX | LOCK_NB) != 0) refuse_taken(path_);
  if (connect(make_socket(SOCK_NONBLOCK).get(), reinterpret_cast<const sockaddr*>(&address),
              sizeof(address)) == 0) {
    refuse_taken(path_);
  }
  show_life();
}

void SocketFile::show_life() const { futimens(lock_.get(), nullptr); }

SocketFile::~SocketFile() {
  if (!is_bound_) return;
  show_life();
  unlink(path_.c_str());
}

Fd SocketFile::listen() {
  const sockaddr_un address = socket_address(path_);
  const std::string what = "cannot listen on " + quote(path_.native());
  Fd listener = make_socket(0);
  if (unlink(path_.c_str()) != 0 && errno != ENOENT) fail_system(what);
  is_bound_ =
      bind(listener.get(), reinterpret_cast<const sockaddr*>(&address), sizeof(address)) == 0;
  if (!is_bound_ || chmod(path_.c_str(), group_ ? 0660 : 0600) != 0) fail_system(what);
  if (group_ && chown(path_.c_str(), -1, *group_) != 0) {
    fail_system("cannot give the socket to --group, which the daemon's user must be in");
  }
  if (::listen(listener.get(), SOMAXCONN) != 0) fail_system(what);
  return listener;
}

gid_t find_group(const std::string& name) {
  if (const group* found = getgrnam(name.c_str())) return found->gr_gid;
  gid_t number = 0;
  const char* end = name.data() + name.size();
  if (const auto read = std::from_chars(name.data(), end, number);
      read.ptr != end || read.ec != std::errc()) {
    fail(ErrorCode::invalid_argument, "there is no group {}", quote(name));
  }
  return number;
}

}  // namespace tensord
