#pragma once

#include <boost/asio/posix/stream_descriptor.hpp>
#include <boost/asio/steady_timer.hpp>
#include <functional>

#include "store/os/fd.h"
#include "store/os/ledger.h"
#include "tensord/error.h"

namespace tensord {

/// Accepts the connections of one listening socket on the event loop, each with a reservation.
class Acceptor {
 public:
  /// If it throws, it has left the socket where it was, and the connection is refused.
  using Admit = std::function<void(Fd& socket, Reservation reservation)>;
  using Refuse = std::function<void(int socket, const Error& why)>;

  Acceptor(const boost::asio::any_io_executor& executor, Fd listener, Admit admit, Refuse refuse);

 private:
  void await_connection();
  bool accept_one();

  boost::asio::posix::stream_descriptor listener_;
  boost::asio::steady_timer pause_;
  const Admit admit_;
  const Refuse refuse_;
};

/// Sockets that listen on all the addresses of "HOST:PORT".
std::vector<Fd> listen_on(const std::string& address);

}  // namespace tensord
