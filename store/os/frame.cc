#include "store/os/frame.h"

#include <linux/sockios.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstring>
#include <thread>

#include "store/base/fail.h"
#include "store/base/text.h"

namespace tensord {
namespace {

constexpr std::uint8_t kMagic = 0xd1;
constexpr std::size_t kFirstBufferBytes = 4096;
constexpr std::size_t kKeptBufferBytes = 4 << 20;

struct Header {
  std::uint8_t magic;
  Frame::Kind kind;
  std::uint8_t code;
  std::uint8_t descriptors;
  std::uint32_t message_bytes;
  std::uint32_t data_bytes;
};
static_assert(sizeof(Header) == 12);

struct Control {
  alignas(cmsghdr) std::array<char, CMSG_SPACE(kMaxDescriptors * sizeof(int))> bytes;
};

/// One recvmsg. Descriptors that come are appended to `descriptors`, or closed if `room` is 0.
/// Fails with EMFILE, having lost the bytes, if there are more, or this process cannot take them.
ssize_t receive_some(int socket, std::span<std::byte> out, std::vector<Fd>& descriptors,
                     std::size_t room) {
  iovec space{out.data(), out.size()};
  Control control;
  msghdr packet{};
  packet.msg_iov = &space;
  packet.msg_iovlen = 1;
  packet.msg_control = control.bytes.data();
  packet.msg_controllen = room > 0 ? CMSG_LEN(std::min(room, kMaxDescriptors) * sizeof(int)) : 0;
  const ssize_t got = recvmsg(socket, &packet, MSG_CMSG_CLOEXEC);
  if (got <= 0 || room == 0) return got;
  if (const cmsghdr* rights = CMSG_FIRSTHDR(&packet)) {
    const std::span received(reinterpret_cast<const int*>(CMSG_DATA(rights)),
                             (rights->cmsg_len - CMSG_LEN(0)) / sizeof(int));
    for (const int descriptor : received) descriptors.emplace_back(descriptor);
  }
  if ((packet.msg_flags & MSG_CTRUNC) == 0) return got;
  errno = EMFILE;
  return -1;
}

/// Deals with a failed send or receive. It returns if the call should be made again.
void handle_failure(const Poll& poll) {
  if (errno == EAGAIN || errno == EINTR) return poll();
  if (errno == EPIPE || errno == ECONNRESET) throw Disconnected("the connection was closed");
  fail_system("cannot use the socket");
}

}  // namespace

ssize_t send_some(int socket, std::span<iovec> buffers, std::span<const int> descriptors) {
  msghdr packet{};
  packet.msg_iov = buffers.data();
  packet.msg_iovlen = buffers.size();
  Control control{};
  if (!descriptors.empty()) {
    packet.msg_control = control.bytes.data();
    packet.msg_controllen = CMSG_SPACE(descriptors.size_bytes());
    cmsghdr* rights = CMSG_FIRSTHDR(&packet);
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    rights->cmsg_len = CMSG_LEN(descriptors.size_bytes());
    std::ranges::copy(descriptors, reinterpret_cast<int*>(CMSG_DATA(rights)));
  }
  const ssize_t sent = sendmsg(socket, &packet, MSG_NOSIGNAL);
  std::size_t left = std::max<ssize_t>(sent, 0);
  for (iovec& buffer : buffers) {
    const std::size_t taken = std::min(left, buffer.iov_len);
    buffer = {static_cast<char*>(buffer.iov_base) + taken, buffer.iov_len - taken};
    left -= taken;
  }
  return sent;
}

Frame Frame::of(const Error& error) {
  return {Kind::error, static_cast<std::uint8_t>(error.code()), error.what()};
}

ErrorCode Frame::error_code() const {
  return std::min(static_cast<ErrorCode>(code), ErrorCode::internal);
}

// Descriptors that have been sent but not yet received count against the sender's limit. Each
// connection therefore waits for its peer to catch up; otherwise workers that stopped reading could
// use up the limit, and the daemon could send descriptors to nobody.
void FrameChannel::limit_descriptors_in_flight(std::size_t more, const Poll& poll) {
  using namespace std::chrono_literals;
  for (auto pause = 20us; in_flight_ + more > kMaxDescriptors;
       pause = std::min(2 * pause, 100'000us)) {
    int unread = 0;
    if (ioctl(socket_, SIOCOUTQ, &unread) != 0 || unread == 0) {
      in_flight_ = 0;
      break;
    }
    poll();
    std::this_thread::sleep_for(pause);
  }
  in_flight_ += more;
}

void FrameChannel::send(const Frame& frame, const Poll& poll) {
  const std::size_t count = frame.descriptors.size();
  Header header{kMagic,
                frame.kind,
                frame.code,
                static_cast<std::uint8_t>(count),
                static_cast<std::uint32_t>(frame.message.size()),
                static_cast<std::uint32_t>(frame.data.size())};
  std::array<iovec, 3> buffers{{{&header, sizeof(header)},
                                {const_cast<char*>(frame.message.data()), frame.message.size()},
                                {const_cast<std::byte*>(frame.data.data()), frame.data.size()}}};
  std::vector<int> descriptors(count);
  std::ranges::transform(frame.descriptors, descriptors.begin(), &Fd::get);
  limit_descriptors_in_flight(count, poll);
  // What followed half a frame would be taken for the rest of it, and the peer would wait for ever.
  if (is_mid_frame_) throw Disconnected("an earlier frame was cut short");
  for (std::size_t left = sizeof(header) + frame.message.size() + frame.data.size(); left > 0;) {
    const ssize_t sent = send_some(socket_, buffers, descriptors);
    if (sent < 0) {
      handle_failure(poll);
      continue;
    }
    left -= sent;
    is_mid_frame_ = left > 0;
    descriptors.clear();
  }
}

/// Receives until `bytes` are unread. The buffer grows with what arrives, not with what a header
/// promises.
void FrameChannel::fill(std::size_t bytes, const Poll& poll) {
  while (end_ - begin_ < bytes) {
    if (begin_ > 0) {
      std::memmove(buffer_.data(), buffer_.data() + begin_, end_ - begin_);
      end_ -= std::exchange(begin_, 0);
    }
    if (end_ == buffer_.size()) buffer_.resize(std::max(kFirstBufferBytes, 2 * end_));
    const ssize_t got =
        receive_some(socket_, std::as_writable_bytes(std::span(buffer_).subspan(end_)),
                     descriptors_, most_descriptors_ - descriptors_.size());
    if (got == 0) throw Disconnected("the connection was closed");
    if (got < 0) {
      handle_failure(poll);
    } else {
      end_ += got;
    }
  }
}

void FrameChannel::shrink() {
  if (begin_ != end_ || buffer_.size() <= 4 * kFirstBufferBytes) return;
  buffer_ = std::vector<char>();
  begin_ = end_ = 0;
}

Frame FrameChannel::receive(const Poll& poll) {
  if (buffer_.size() > kKeptBufferBytes) shrink();
  fill(sizeof(Header), poll);
  Header header{};
  std::memcpy(&header, &buffer_[begin_], sizeof(header));
  if (header.magic != kMagic || header.kind > Frame::Kind::error ||
      header.descriptors > descriptors_.size()) {
    fail(ErrorCode::invalid_argument, "the other end does not speak tensord's local protocol");
  }
  const std::size_t size = std::size_t{header.message_bytes} + header.data_bytes;
  if (size > kMaxFrameBytes) {
    fail(ErrorCode::limit, "the message has {} bytes, and the limit is {}", with_commas(size),
         with_commas(kMaxFrameBytes));
  }
  fill(sizeof(Header) + size, poll);
  const char* body = buffer_.data() + begin_ + sizeof(Header);
  begin_ += sizeof(Header) + size;
  Frame frame{header.kind,
              header.code,
              {body, header.message_bytes},
              std::as_bytes(std::span(body + header.message_bytes, header.data_bytes))};
  const auto others = descriptors_.begin() + header.descriptors;
  std::move(descriptors_.begin(), others, std::back_inserter(frame.descriptors));
  descriptors_.erase(descriptors_.begin(), others);
  return frame;
}

}  // namespace tensord
