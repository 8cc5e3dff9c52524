#pragma once

#include <atomic>
#include <list>
#include <mutex>
#include <string>
#include <thread>

#include "store/os/fd.h"

namespace tensord::test {

/// Stands between clients and a server on loopback, to count the bytes and to break the way.
class Relay {
 public:
  /// `server` is "127.0.0.1:PORT".
  explicit Relay(const std::string& server);
  ~Relay();

  const std::string& address() const { return address_; }
  /// The bytes that have passed from the server to its clients.
  std::uint64_t bytes() const { return bytes_; }

  /// Once so many more bytes have passed, drops every connection, and every new one.
  void cut_after(std::uint64_t bytes) { limit_ = bytes_ + bytes; }

  /// The same, at once.
  void cut();
  bool is_cut() const { return bytes_ >= limit_; }
  /// Ends a cut. New connections go to `server`.
  void restore(const std::string& server);

 private:
  struct Connection {
    Fd client;
    Fd server;
    std::jthread up{};
    std::jthread down{};
  };

  void accept_all();
  void forward(const Fd& from, const Fd& to, bool is_counted);

  const std::string address_;
  const Fd listener_;
  std::atomic<int> port_;
  std::atomic<std::uint64_t> bytes_ = 0;
  std::atomic<std::uint64_t> limit_ = UINT64_MAX;
  std::mutex mutex_;
  std::list<Connection> connections_;
  std::jthread acceptor_;
};

}  // namespace tensord::test
