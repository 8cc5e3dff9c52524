#pragma once

#include <sys/socket.h>

#include "proto/address.h"
#include "proto/method.h"
#include "store/os/frame.h"
#include "tests/support/process.h"

namespace tensord::test {

/// A connection to the local socket that bypasses the client library, so that tests can break the
/// protocol.
class RawClient {
 public:
  explicit RawClient(const std::string& path) {
    const sockaddr_un address = socket_address(path);
    require(
        connect(socket_.get(), reinterpret_cast<const sockaddr*>(&address), sizeof(address)) == 0,
        "the socket takes a connection");
  }

  void send_bytes(std::string_view bytes) const {
    require(::send(socket_.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL) == std::ssize(bytes),
            "it is sent");
  }

  void send(const Frame& frame) {
    channel_.send(frame, [] {});
  }
  Frame receive() {
    return channel_.receive([] {});
  }

  /// Sends a FetchRequest for one tensor. Both names must be short.
  void fetch(const std::string& checkpoint, const std::string& name) {
    const auto field = [](int number, const std::string& bytes) {
      return std::string{char(number << 3 | 2), char(bytes.size())} + bytes;
    };
    send({Frame::Kind::call, std::uint8_t(Method::fetch),
          field(1, checkpoint) + field(3, field(1, name))});
  }

 private:
  Fd socket_{::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0), "cannot create a socket"};
  FrameChannel channel_{socket_.get()};
};

}  // namespace tensord::test
