#include "server/socket/systemd.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cstddef>
#include <cstdlib>
#include <sstream>

#include "proto/address.h"
#include "store/os/frame.h"

namespace tensord {
namespace {

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

}  // namespace

Fd connect_to_systemd() {
  const std::string path = variable("NOTIFY_SOCKET");
  if (!path.starts_with('/') && !path.starts_with('@')) return {};
  sockaddr_un address = socket_address(path);
  if (path[0] == '@') address.sun_path[0] = '\0';  // A name in the abstract namespace.
  Fd sender(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0), "cannot create a socket");
  const timeval patience{1, 0};
  // The variable may have been meant for a parent process, so it is no error if nobody listens.
  const bool is_connected =
      setsockopt(sender.get(), SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof(patience)) == 0 &&
      connect(sender.get(), reinterpret_cast<const sockaddr*>(&address),
              offsetof(sockaddr_un, sun_path) + path.size()) == 0;
  return is_connected ? std::move(sender) : Fd();
}

bool send_notice(const Fd& socket, std::string_view text, int file) {
  iovec buffer{const_cast<char*>(text.data()), text.size()};
  return socket && TEMP_FAILURE_RETRY(
                       send_some(socket.get(), {&buffer, 1}, {&file, file < 0 ? 0U : 1U})) >= 0;
}

std::vector<NamedFile> take_from_systemd() {
  constexpr int kFirst = 3;
  const bool is_for_us = variable("LISTEN_PID") == std::to_string(getpid());
  const int count = is_for_us ? std::atoi(variable("LISTEN_FDS").c_str()) : 0;
  std::istringstream names(variable("LISTEN_FDNAMES"));
  std::vector<NamedFile> files;
  std::string name;
  for (int number = kFirst; number < kFirst + count && std::getline(names, name, ':'); ++number) {
    if (fcntl(number, F_SETFD, FD_CLOEXEC) == 0) files.emplace_back(name, Fd(number));
  }
  for (const char* each : {"LISTEN_PID", "LISTEN_FDS", "LISTEN_FDNAMES"}) unsetenv(each);
  return files;
}

}  // namespace tensord
