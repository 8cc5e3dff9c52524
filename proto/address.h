// Socket paths, network addresses, token files and "CKPT:DTYPE", as both the daemon and its clients
// read them.
#pragma once

#include <sys/un.h>

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "store/base/wait.h"
#include "store/os/fd.h"
#include "tensord/dtype.h"

namespace tensord {

inline constexpr const char* kSystemSocket = "/run/tensord/tensord.sock";

/// Where this user's daemon may put its socket when given no flags, best first.
std::vector<std::filesystem::path> user_sockets();

/// Where the daemon that "tensorctl run" starts may put its socket: beside this user's own.
inline constexpr const char* kOnDemandSocket = "on-demand.sock";
std::vector<std::filesystem::path> on_demand_sockets();

/// The first of `sockets` whose folder belongs to this user, or can be made. Throws if none does.
std::filesystem::path claim_socket_folder(const std::vector<std::filesystem::path>& sockets);

/// Throws if the path is too long for a socket.
sockaddr_un socket_address(const std::filesystem::path& path);

/// Connects a Unix socket, whose sends and receives from then on return each kPollInterval. Returns
/// errno, or 0.
int connect_socket(const Fd& socket, const std::filesystem::path& path, const Poll& poll);

/// The file beside a socket that its daemon locks. The daemon touches it every few seconds and at
/// its stop, which is how a client knows that one was there a moment ago.
inline std::string lock_path(const std::filesystem::path& socket) {
  return socket.native() + ".lock";
}

struct HostPort {
  std::string host;
  int port = 0;

  /// Reads "HOST:PORT", with an IPv6 host in brackets.
  static HostPort parse(const std::string& text);

  bool is_loopback() const;
};

/// Reads "CKPT" or "CKPT:DTYPE". A colon with no dtype after it is part of the name.
std::pair<std::string, std::optional<DType>> split_dtype(const std::string& text);

/// The token in a file, without the white space or byte-order mark that an editor leaves.
std::string read_token(const std::string& path);

}  // namespace tensord
