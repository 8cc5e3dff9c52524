#pragma once

#include <sys/types.h>

#include <filesystem>
#include <optional>
#include <string>

#include "store/os/fd.h"

namespace tensord {

/// Owns the path of the daemon's socket. While it exists no second daemon can use that path, and
/// its destructor removes the socket.
class SocketFile {
 public:
  /// An empty `path` means this user's default. Only the daemon's user and `group` can connect.
  SocketFile(const std::string& path, std::optional<gid_t> group);
  SocketFile(const SocketFile&) = delete;
  SocketFile& operator=(const SocketFile&) = delete;
  ~SocketFile();

  const std::filesystem::path& path() const { return path_; }

  /// Touches the lock file. See lock_path.
  void show_life() const;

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
