#include "proto/frame.h"

#include <linux/sockios.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstring>
#include <system_error>
#include <thread>

#include "proto/method.h"
#include "store/tensor/fail.h"
#include "store/tensor/text.h"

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

/// Deals with a failed send or receive. It returns if the call should be made again.
void handle_failure(const std::function<void()>& poll) {
  if (errno == EAGAIN || errno == EINTR) return poll();
  if (errno == EPIPE || errno == ECONNRESET) throw Disconnected("the connection was closed");
  fail_system("cannot use the socket");
}

}  // namespace

// The kernel counts descriptors in sockets' buffers against their sender's limit. Without a bound
// for each connection, workers that stopped reading could make it refuse everyone's.
void FrameChannel::limit_descriptors_in_flight(std::size_t more,
                                               const std::function<void()>& poll) {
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

void FrameChannel::send(const Frame& frame, const std::function<void()>& poll) {
  const std::size_t count = frame.descriptors.size();
  Header header{kMagic,
                frame.kind,
                frame.code,
                static_cast<std::uint8_t>(count),
                static_cast<std::uint32_t>(frame.message.size()),
                static_cast<std::uint32_t>(frame.data.size())};
  std::array<iovec, 3> parts{{{&header, sizeof(header)},
                              {const_cast<char*>(frame.message.data()), frame.message.size()},
                              {const_cast<std::byte*>(frame.data.data()), frame.data.size()}}};
  msghdr packet{};
  packet.msg_iov = parts.data();
  packet.msg_iovlen = parts.size();
  Control control{};
  if (count > 0) {
    limit_descriptors_in_flight(count, poll);
    packet.msg_control = control.bytes.data();
    packet.msg_controllen = CMSG_SPACE(count * sizeof(int));
    cmsghdr* rights = CMSG_FIRSTHDR(&packet);
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    rights->cmsg_len = CMSG_LEN(count * sizeof(int));
    std::ranges::transform(frame.descriptors, reinterpret_cast<int*>(CMSG_DATA(rights)), &Fd::get);
  }
  for (std::size_t left = sizeof(header) + frame.message.size() + frame.data.size(); left > 0;) {
    ssize_t sent = sendmsg(socket_, &packet, MSG_NOSIGNAL);
    if (sent < 0) {
      handle_failure(poll);
      continue;
    }
    left -= sent;
    packet.msg_controllen = 0;
    for (iovec& part : parts) {
      const std::size_t taken = std::min<std::size_t>(sent, part.iov_len);
      part = {static_cast<char*>(part.iov_base) + taken, part.iov_len - taken};
      sent -= static_cast<ssize_t>(taken);
    }
  }
}

/// Receives until `bytes` are unread. The buffer grows with what arrives, not with what a header
/// promises.
void FrameChannel::fill(std::size_t bytes, const std::function<void()>& poll) {
  while (end_ - begin_ < bytes) {
    if (begin_ > 0) {
      std::memmove(buffer_.data(), buffer_.data() + begin_, end_ - begin_);
      end_ -= std::exchange(begin_, 0);
    }
    if (end_ == buffer_.size()) buffer_.resize(std::max(kFirstBufferBytes, 2 * end_));
    iovec space{&buffer_[end_], buffer_.size() - end_};
    Control control;
    msghdr packet{};
    packet.msg_iov = &space;
    packet.msg_iovlen = 1;
    packet.msg_control = control.bytes.data();
    packet.msg_controllen = accepts_descriptors_ ? control.bytes.size() : 0;
    const ssize_t got = recvmsg(socket_, &packet, MSG_CMSG_CLOEXEC);
    if (got == 0) throw Disconnected("the connection was closed");
    if (got < 0) {
      handle_failure(poll);
      continue;
    }
    end_ += got;
    if (const cmsghdr* rights = CMSG_FIRSTHDR(&packet)) {
      const std::span received(reinterpret_cast<const int*>(CMSG_DATA(rights)),
                               (rights->cmsg_len - CMSG_LEN(0)) / sizeof(int));
      for (const int descriptor : received) descriptors_.emplace_back(descriptor);
    }
    if (accepts_descriptors_ && (packet.msg_flags & MSG_CTRUNC) != 0) {
      fail_system("cannot receive shared memory", EMFILE);
    }
  }
}

Frame FrameChannel::receive(const std::function<void()>& poll) {
  if (begin_ == end_ && buffer_.size() > kKeptBufferBytes) {
    buffer_ = std::vector<char>();
    begin_ = end_ = 0;
  }
  fill(sizeof(Header), poll);
  Header header{};
  std::memcpy(&header, &buffer_[begin_], sizeof(header));
  if (header.magic != kMagic || header.kind > Frame::Kind::error ||
      header.descriptors > descriptors_.size()) {
    fail(ErrorCode::invalid_argument, "the other end does not speak tensord's local protocol");
  }
  const std::size_t size = std::size_t{header.message_bytes} + header.data_bytes;
  if (size > kMaxRequestBytes) {
    fail(ErrorCode::limit, "the message has {} bytes, and the limit is {}", with_commas(size),
         with_commas(kMaxRequestBytes));
  }
  fill(sizeof(Header) + size, poll);
  const char* body = buffer_.data() + begin_ + sizeof(Header);
  begin_ += sizeof(Header) + size;
  Frame frame{header.kind,
              header.code,
              {body, header.message_bytes},
              std::as_bytes(std::span(body + header.message_bytes, header.data_bytes))};
  for (; frame.descriptors.size() < header.descriptors; descriptors_.pop_front()) {
    frame.descriptors.push_back(std::move(descriptors_.front()));
  }
  return frame;
}

}  // namespace tensord
