#include "store/os/socket.h"

#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>

namespace tensord {
namespace {

struct Control {
  alignas(cmsghdr) std::array<char, CMSG_SPACE(kMaxDescriptors * sizeof(int))> bytes;
};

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

ssize_t receive_some(int socket, std::span<std::byte> out, std::vector<Fd>* descriptors) {
  iovec space{out.data(), out.size()};
  Control control;
  msghdr packet{};
  packet.msg_iov = &space;
  packet.msg_iovlen = 1;
  packet.msg_control = control.bytes.data();
  packet.msg_controllen = descriptors != nullptr ? control.bytes.size() : 0;
  const ssize_t got = recvmsg(socket, &packet, MSG_CMSG_CLOEXEC);
  if (got <= 0 || descriptors == nullptr) return got;
  if (const cmsghdr* rights = CMSG_FIRSTHDR(&packet)) {
    const std::span received(reinterpret_cast<const int*>(CMSG_DATA(rights)),
                             (rights->cmsg_len - CMSG_LEN(0)) / sizeof(int));
    for (const int descriptor : received) descriptors->emplace_back(descriptor);
  }
  if ((packet.msg_flags & MSG_CTRUNC) == 0) return got;
  errno = EMFILE;
  return -1;
}

}  // namespace tensord
