#include "server/local_server.h"

#include <sys/socket.h>

#include <thread>

#include "server/local_connection.h"
#include "store/base/fail.h"

namespace tensord {

namespace asio = boost::asio;

LocalServer::LocalServer(const asio::any_io_executor& executor, Fd listener, Service& service,
                         std::optional<gid_t> group, std::size_t max_connections)
    : service_(service),
      group_(group),
      max_connections_(max_connections),
      acceptor_(executor, std::move(listener), std::bind_front(&LocalServer::start, this),
                turn_away) {}

LocalServer::~LocalServer() {
  std::unique_lock lock(mutex_);
  for (const int socket : sockets_) shutdown(socket, SHUT_RDWR);
  closed_.wait(lock, [&] { return sockets_.empty(); });
}

bool LocalServer::has_connections() {
  const std::lock_guard lock(mutex_);
  return !sockets_.empty();
}

void LocalServer::start(Fd& socket, Reservation reservation) {
  const std::lock_guard lock(mutex_);
  if (sockets_.size() >= max_connections_) {
    fail(ErrorCode::limit, "the daemon has {} connections, the limit that --max-connections sets",
         max_connections_);
  }
  std::thread([this, number = socket.get(), reservation = std::move(reservation)]() mutable {
    serve_connection(number, service_, group_);
    const std::lock_guard relock(mutex_);
    const Fd ended(sockets_.extract(number).value());
    reservation.release();
    closed_.notify_all();
  }).detach();
  sockets_.insert(socket.release());
}

}  // namespace tensord
