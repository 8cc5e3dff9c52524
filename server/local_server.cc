#include "server/local_server.h"

#include <fcntl.h>

#include <thread>

#include "server/local_connection.h"
#include "server/log.h"
#include "store/base/fail.h"

namespace tensord {

namespace asio = boost::asio;

LocalServer::LocalServer(const asio::any_io_executor& executor, Fd listener, Service& service,
                         std::optional<gid_t> group, std::size_t max_connections)
    : acceptor_(executor, asio::local::stream_protocol(), listener.release()),
      pause_(executor),
      service_(service),
      group_(group),
      max_connections_(max_connections) {
  acceptor_.native_non_blocking(true);
  await_connection();
}

LocalServer::~LocalServer() {
  std::unique_lock lock(mutex_);
  for (const int socket : sockets_) shutdown(socket, SHUT_RDWR);
  closed_.wait(lock, [&] { return sockets_.empty(); });
}

bool LocalServer::has_connections() {
  const std::lock_guard lock(mutex_);
  return !sockets_.empty();
}

void LocalServer::await_connection() {
  if (!spare_) spare_ = Fd(open("/", O_PATH | O_CLOEXEC));
  acceptor_.async_wait(asio::socket_base::wait_read, [this](boost::system::error_code error) {
    if (error) return;
    if (accept_one()) return await_connection();
    pause_.expires_after(std::chrono::milliseconds(50));
    pause_.async_wait([this](boost::system::error_code cancelled) {
      if (!cancelled) await_connection();
    });
  });
}

// Asio's own accept would leave the socket open across exec.
bool LocalServer::accept_one() {
  const auto accept = [&] {
    return Fd(accept4(acceptor_.native_handle(), nullptr, nullptr, SOCK_CLOEXEC));
  };
  Fd socket = accept();
  const int failure = socket ? 0 : errno;
  if (failure == EMFILE || failure == ENFILE) {
    spare_ = {};
    socket = accept();
  }
  if (!socket) return errno == EAGAIN;
  try {
    if (failure != 0) fail_system("the daemon cannot take another connection", failure);
    // If no thread can be started, this copy of the descriptor still serves to say so.
    start(Fd(fcntl(socket.get(), F_DUPFD_CLOEXEC, 0), "the daemon cannot take another connection"));
  } catch (const std::exception&) {
    log(Level::warn, current_error().what());
    turn_away(socket.get(), current_error());
  }
  return true;
}

void LocalServer::start(Fd socket) {
  const std::lock_guard lock(mutex_);
  if (sockets_.size() >= max_connections_) {
    fail(ErrorCode::limit, "the daemon has {} connections, the limit that --max-connections sets",
         max_connections_);
  }
  const int number = socket.get();
  std::thread([this, socket = std::move(socket)] {
    serve_connection(socket.get(), service_, group_);
    const std::lock_guard relock(mutex_);
    sockets_.erase(socket.get());
    closed_.notify_all();
  }).detach();
  sockets_.insert(number);
}

}  // namespace tensord
