#include "proto/address.h"

#include <arpa/inet.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <cstdlib>

#include "store/base/fail.h"
#include "store/base/text.h"
#include "store/os/fd.h"

namespace tensord {

std::vector<std::filesystem::path> user_sockets() {
  std::vector<std::filesystem::path> paths;
  const char* runtime = std::getenv("XDG_RUNTIME_DIR");
  if (runtime != nullptr && runtime[0] == '/') {
    paths.emplace_back(fmt::format("{}/tensord/tensord.sock", runtime));
  } else if (geteuid() != 0) {
    // Where the variable would point in a login session, for workers that cron starts.
    paths.emplace_back(fmt::format("/run/user/{}/tensord/tensord.sock", geteuid()));
  }
  if (geteuid() == 0) paths.emplace_back(kSystemSocket);
  paths.emplace_back(fmt::format("/tmp/tensord-{}/tensord.sock", geteuid()));
  return paths;
}

std::vector<std::filesystem::path> on_demand_sockets() {
  std::vector<std::filesystem::path> paths = user_sockets();
  std::erase(paths, kSystemSocket);
  for (std::filesystem::path& path : paths) path.replace_filename(kOnDemandSocket);
  return paths;
}

std::filesystem::path claim_socket_folder(const std::vector<std::filesystem::path>& sockets) {
  for (const std::filesystem::path& path : sockets) {
    const std::filesystem::path folder = path.parent_path();
    struct stat status {};
    mkdir(folder.c_str(), 0700);  // A failure shows in the check that follows.
    if (lstat(folder.c_str(), &status) == 0 && S_ISDIR(status.st_mode) &&
        (status.st_uid == geteuid() || path == kSystemSocket) &&
        access(folder.c_str(), W_OK) == 0) {
      return path;
    }
  }
  fail(ErrorCode::permission_denied,
       "cannot make the folder of {}. Set XDG_RUNTIME_DIR, or give the daemon a --socket.",
       quote(sockets.back().native()));
}

sockaddr_un socket_address(const std::filesystem::path& path) {
  sockaddr_un address{};
  address.sun_family = AF_UNIX;
  if (path.empty() || path.native().size() >= sizeof(address.sun_path)) {
    fail(ErrorCode::invalid_argument, "a socket's path must have 1 to {} bytes, unlike {}",
         sizeof(address.sun_path) - 1, quote(path.native()));
  }
  std::ranges::copy(path.native(), address.sun_path);
  return address;
}

int connect_socket(const Fd& socket, const std::filesystem::path& path, const Poll& poll) {
  const timeval interval{0, std::chrono::microseconds(kPollInterval).count()};
  for (const int timeout : {SO_RCVTIMEO, SO_SNDTIMEO}) {
    if (setsockopt(socket.get(), SOL_SOCKET, timeout, &interval, sizeof(interval)) != 0) {
      fail_system("cannot set a timeout on the socket");
    }
  }
  const sockaddr_un address = socket_address(path);
  while (connect(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof(address)) != 0) {
    if (errno != EAGAIN && errno != EINTR) return errno;
    poll();
  }
  return 0;
}

HostPort HostPort::parse(const std::string& text) {
  const std::size_t colon = text.rfind(':');
  if (colon != std::string::npos && colon > 0) {
    HostPort address{text.substr(0, colon)};
    const char* end = text.data() + text.size();
    if (std::from_chars(&text[colon + 1], end, address.port).ptr == end && address.port > 0 &&
        address.port < 65536) {
      return address;
    }
  }
  fail(ErrorCode::invalid_argument, "{} is not HOST:PORT, such as 127.0.0.1:7400", quote(text));
}

bool HostPort::is_loopback() const {
  in_addr address{};
  return lower_case(host) == "localhost" || host == "[::1]" ||
         (inet_pton(AF_INET, host.c_str(), &address) == 1 && ntohl(address.s_addr) >> 24 == 127);
}

std::pair<std::string, std::optional<DType>> split_dtype(const std::string& text) {
  if (const std::size_t colon = text.rfind(':'); colon != std::string::npos) {
    try {
      return {text.substr(0, colon), parse_dtype(text.substr(colon + 1))};
    } catch (const Error&) {
      // The colon is part of the path.
    }
  }
  return {text, std::nullopt};
}

std::string read_token(const std::string& path) {
  constexpr std::size_t kMaxTokenBytes = 4096;
  std::string token(trim(read_file(path)));
  if (token.empty()) fail(ErrorCode::invalid_argument, "the token file {} is empty", quote(path));
  if (token.size() > kMaxTokenBytes ||
      !std::ranges::all_of(token, [](char c) { return c >= ' ' && c <= '~'; })) {
    fail(ErrorCode::invalid_argument,
         "the token file {} must hold one line of at most {} printable ASCII characters, saved as "
         "ASCII or UTF-8",
         quote(path), kMaxTokenBytes);
  }
  return token;
}

}  // namespace tensord
