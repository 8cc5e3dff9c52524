// Calls and replies as frames on a Unix socket. Workers talk to the daemon in this way, and so does
// the store to its HDF5 helper. docs/protocol.md describes the bytes.
#pragma once

#include <sys/uio.h>

#include <cstdint>
#include <string_view>
#include <vector>

#include "store/base/bytes.h"
#include "store/base/wait.h"
#include "store/os/fd.h"
#include "tensord/error.h"

namespace tensord {

/// The most descriptors in a frame: few enough for a worker with a low ulimit to take at once.
inline constexpr std::size_t kMaxDescriptors = 64;
/// The most that the message and the data of one frame can have together.
inline constexpr std::size_t kMaxFrameBytes = 32 << 20;

/// The connection failed, as opposed to the call. Another connection may do better.
class Disconnected : public Error {
 public:
  /// What there is to show for the other side.
  enum class Sign { none, was_there_lately, was_in_this_call };

  explicit Disconnected(const std::string& message, Sign sign = Sign::none)
      : Error(ErrorCode::unavailable, message), sign_(sign) {}

  Sign sign() const { return sign_; }

 private:
  Sign sign_;
};

struct Frame {
  enum class Kind : std::uint8_t {
    call,        ///< `code` says what is asked for.
    reply,       ///< More frames follow.
    last_reply,  ///< It ends the call.
    end,         ///< It ends the call, and has no message.
    error,       ///< It ends the call. `code` is an ErrorCode, and the message is plain text.
  };

  /// The frame that reports `error`, which must outlive it.
  static Frame of(const Error& error);
  ErrorCode error_code() const;

  Kind kind = Kind::end;
  std::uint8_t code = 0;
  std::string_view message{};
  Bytes data{};
  std::vector<Fd> descriptors{};
};

/// One sendmsg. It advances `buffers` past what was sent. The descriptors go with the first byte.
ssize_t send_some(int socket, std::span<iovec> buffers, std::span<const int> descriptors);

/// Sends and receives frames on a blocking Unix socket, which it does not own.
///
/// Each call runs `poll`, which may throw, whenever a timeout set on the socket expires. After any
/// exception the connection is of no more use.
class FrameChannel {
 public:
  /// It keeps at most `most_descriptors` that have arrived and that no frame has taken. While it
  /// has that many, others are closed unseen.
  explicit FrameChannel(int socket, std::size_t most_descriptors = SIZE_MAX)
      : socket_(socket), most_descriptors_(most_descriptors) {}

  void send(const Frame& frame, const Poll& poll);

  /// The frame's message and data point into this object, and are valid until the next receive.
  Frame receive(const Poll& poll);

  /// Gives up a buffer that a large frame has left, before the connection falls idle.
  void shrink();

 private:
  void fill(std::size_t bytes, const Poll& poll);
  void limit_descriptors_in_flight(std::size_t more, const Poll& poll);

  int socket_;
  std::size_t most_descriptors_;
  std::size_t in_flight_ = 0;
  bool is_mid_frame_ = false;
  /// The bytes [begin_, end_) are received and not yet returned.
  std::vector<char> buffer_;
  std::size_t begin_ = 0;
  std::size_t end_ = 0;
  std::vector<Fd> descriptors_;
};

}  // namespace tensord
