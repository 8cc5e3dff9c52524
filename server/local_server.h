#pragma once

#include <sys/types.h>

#include <condition_variable>
#include <mutex>
#include <optional>
#include <set>

#include "server/acceptor.h"
#include "service/service.h"

namespace tensord {

/// The Unix socket front end. It accepts connections on the event loop, and serves each on a thread
/// of its own. A call that waits on a disk then delays no other, and a get from the cache never
/// passes between threads.
class LocalServer {
 public:
  LocalServer(const boost::asio::any_io_executor& executor, Fd listener, Service& service,
              std::optional<gid_t> group, std::size_t max_connections);

  /// Disconnects everyone, and waits for their calls to end.
  ~LocalServer();

  bool has_connections();

 private:
  void start(Fd& socket, Reservation reservation);

  Service& service_;
  const std::optional<gid_t> group_;
  const std::size_t max_connections_;

  std::mutex mutex_;
  std::condition_variable closed_;
  std::set<int> sockets_;
  Acceptor acceptor_;
};

}  // namespace tensord
