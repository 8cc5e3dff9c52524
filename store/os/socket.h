// Sends and receives bytes and file descriptors on a Unix socket. Each function makes one system
// call and returns its result: the number of bytes, or -1 with errno set.
#pragma once

#include <sys/uio.h>

#include <cstddef>
#include <span>
#include <vector>

#include "store/os/fd.h"

namespace tensord {

/// The most descriptors in a message: few enough for a worker with a low ulimit to take at once.
inline constexpr std::size_t kMaxDescriptors = 64;

/// Sends as much of `buffers` as fits, and advances them past what was sent. The descriptors travel
/// with the first byte.
ssize_t send_some(int socket, std::span<iovec> buffers, std::span<const int> descriptors);

/// Appends the descriptors that come to `descriptors`. If that is null, they are closed unseen.
/// Fails with EMFILE, having lost the bytes, if this process has no room for them.
ssize_t receive_some(int socket, std::span<std::byte> out, std::vector<Fd>* descriptors);

}  // namespace tensord
