#pragma once

#include <sys/types.h>

#include <filesystem>
#include <optional>
#include <string>

#include "store/os/fd.h"

namespace tensord {

/// The daemon's claim on a socket's path. It keeps any second daemon out, and removes the socket
/// when it ends.
class SocketFile {
 public:
  /// An empty `path` means this user's default. Only the daemon's user and `group` can connect.
  SocketFile(const std::string& path, std::optional<gid_t> group);
  SocketFile(const SocketFile&) = delete;
  SocketFile& operator=(const SocketFile&) = delete;
  ~SocketFile();

  const std::filesystem::path& path() const { return path_; }

  /// Replaces a stale socket, if there is one, with one that listens.
  Fd listen();

 private:
  std::optional<gid_t> group_;
  std::filesystem::path path_;
  Fd lock_;
  bool is_bound_ = false;
};

/// The group of that name or number.
gid_t find_group(const std::string& name);

}  // namespace tensord
