#include "tests/support/relay.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <vector>

#include "proto/address.h"
#include "tests/support/daemon.h"

namespace tensord::test {
namespace {

/// A socket that is bound or connected to a port on loopback, or none if that fails.
Fd attach(decltype(connect)& how, int port) {
  Fd attached(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0), "cannot create a socket");
  const int on = 1;
  setsockopt(attached.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
  const sockaddr_in address{AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}, {}};
  if (how(attached.get(), reinterpret_cast<const sockaddr*>(&address), sizeof(address)) != 0) {
    return {};
  }
  return attached;
}

}  // namespace

Relay::Relay(const std::string& server)
    : address_(free_address()),
      listener_(attach(bind, HostPort::parse(address_).port)),
      port_(HostPort::parse(server).port) {
  require(listen(listener_.get(), SOMAXCONN) == 0, "the relay listens");
  acceptor_ = std::jthread([this] { accept_all(); });
}

Relay::~Relay() {
  shutdown(listener_.get(), SHUT_RDWR);
  acceptor_.join();
  cut();
}

void Relay::cut() {
  const std::lock_guard lock(mutex_);
  limit_ = 0;
  for (const Connection& connection : connections_) shutdown(connection.client.get(), SHUT_RDWR);
}

void Relay::restore(const std::string& server) {
  port_ = HostPort::parse(server).port;
  limit_ = UINT64_MAX;
}

void Relay::accept_all() {
  while (Fd client{accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC)}) {
    Fd server = is_cut() ? Fd() : attach(connect, port_);
    if (!server) continue;
    const std::lock_guard lock(mutex_);
    Connection& added = connections_.emplace_back(Connection{std::move(client), std::move(server)});
    added.up = std::jthread([this, &added] { forward(added.client, added.server, false); });
    added.down = std::jthread([this, &added] { forward(added.server, added.client, true); });
  }
}

void Relay::forward(const Fd& from, const Fd& to, bool is_counted) {
  std::vector<char> buffer(64 << 10);
  for (ssize_t size = 0; (size = recv(from.get(), buffer.data(), buffer.size(), 0)) > 0;) {
    if (is_counted) bytes_ += size;
    if (is_cut() || send(to.get(), buffer.data(), size, MSG_NOSIGNAL) != size) break;
  }
  shutdown(from.get(), SHUT_RDWR);
  shutdown(to.get(), SHUT_RDWR);
}

}  // namespace tensord::test
