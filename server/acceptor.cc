#include "server/acceptor.h"

#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <set>

#include "proto/address.h"
#include "server/log.h"
#include "store/base/fail.h"
#include "store/base/text.h"

namespace tensord {
namespace {

namespace asio = boost::asio;
using asio::ip::tcp;

/// A thread's stacks or gRPC's tables, the socket, and a buffer for small calls.
constexpr Amount kConnectionSize{48 << 10, 1};

/// Empty if it fails, and errno then says why.
Fd listen_at(const tcp::endpoint& place) {
  Fd listener(socket(place.protocol().family(), SOCK_STREAM | SOCK_CLOEXEC, 0));
  const auto set = [&](int level, int option, int value) {
    return setsockopt(listener.get(), level, option, &value, sizeof(value)) == 0;
  };
  // Connections inherit TCP_NODELAY.
  const bool listens = listener && set(SOL_SOCKET, SO_REUSEADDR, 1) &&
                       set(IPPROTO_TCP, TCP_NODELAY, 1) &&
                       (place.address().is_v4() || set(IPPROTO_IPV6, IPV6_V6ONLY, 0)) &&
                       bind(listener.get(), place.data(), place.size()) == 0 &&
                       listen(listener.get(), SOMAXCONN) == 0;
  return listens ? std::move(listener) : Fd();
}

}  // namespace

Acceptor::Acceptor(const asio::any_io_executor& executor, Fd listener, Admit admit, Refuse refuse)
    : listener_(executor, listener.release()),
      pause_(executor),
      admit_(std::move(admit)),
      refuse_(std::move(refuse)) {
  listener_.native_non_blocking(true);
  await_connection();
}

void Acceptor::await_connection() {
  listener_.async_wait(asio::posix::descriptor_base::wait_read,
                       [this](boost::system::error_code error) {
                         if (error) return;
                         if (accept_one()) return await_connection();
                         pause_.expires_after(std::chrono::milliseconds(50));
                         pause_.async_wait([this](boost::system::error_code cancelled) {
                           if (!cancelled) await_connection();
                         });
                       });
}

// Asio's own accept would leave the socket open across exec. The ledger keeps a few descriptors
// aside, so that a caller can always be accepted and told why it is refused.
bool Acceptor::accept_one() {
  Fd socket(accept4(listener_.native_handle(), nullptr, nullptr, SOCK_CLOEXEC));
  if (!socket) return errno == EAGAIN;
  try {
    admit_(socket, Reservation(Expense::connections, kConnectionSize));
  } catch (const std::exception&) {
    log(Level::warn, fmt::format("refused a connection: {}", current_error().what()));
    if (refuse_) refuse_(socket.get(), current_error());
  }
  return true;
}

std::vector<Fd> listen_on(const std::string& address) {
  HostPort wanted = HostPort::parse(address);
  std::erase_if(wanted.host, [](char c) { return c == '[' || c == ']'; });
  asio::io_context context;
  boost::system::error_code unresolved;
  std::set<tcp::endpoint> places;
  for (const auto& found : tcp::resolver(context).resolve(wanted.host, std::to_string(wanted.port),
                                                          tcp::resolver::passive, unresolved)) {
    places.insert(found.endpoint());
  }
  std::vector<Fd> listeners;
  bool is_taken = false;
  for (const tcp::endpoint& place : places) {
    // Either wildcard stands for both families, where the host has both.
    Fd listener = place.address().is_unspecified() ? listen_at({tcp::v6(), place.port()}) : Fd();
    if (!listener) listener = listen_at(place);
    is_taken |= !listener && errno == EADDRINUSE;
    if (listener) listeners.push_back(std::move(listener));
  }
  if (listeners.empty() || is_taken) {
    fail(ErrorCode::unavailable, "cannot listen on {}: {}", quote(address),
         unresolved ? unresolved.message()
         : is_taken ? "the port is in use"
                    : "the address is not this host's, or the port is not for this user");
  }
  return listeners;
}

}  // namespace tensord
