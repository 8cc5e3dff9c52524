// systemd's notification protocol is a single datagram, so it is written here rather than by
// linking libsystemd and its five dependencies.
#include "server/notify.h"

#include <sys/socket.h>

#include <cstddef>
#include <cstdlib>

#include "proto/address.h"
#include "store/os/fd.h"

namespace tensord {

void notify_systemd(std::string_view state) {
  const char* variable = std::getenv("NOTIFY_SOCKET");
  const std::string_view path = variable == nullptr ? "" : variable;
  if (!path.starts_with('/') && !path.starts_with('@')) return;
  sockaddr_un address = socket_address(path);
  if (path[0] == '@') address.sun_path[0] = '\0';  // A name in the abstract namespace.
  const Fd sender(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0), "cannot create a socket");
  // The variable may have been meant for a parent process, so it is no error if nobody listens.
  sendto(sender.get(), state.data(), state.size(), MSG_NOSIGNAL,
         reinterpret_cast<const sockaddr*>(&address),
         offsetof(sockaddr_un, sun_path) + path.size());
}

}  // namespace tensord
