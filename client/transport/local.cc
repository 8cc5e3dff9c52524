// The transport of "unix:": frames over the daemon's socket, which can carry the descriptors of
// segments.
#include <pthread.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <mutex>
#include <set>
#include <system_error>

#include "client/transport/transport.h"
#include "proto/address.h"
#include "store/base/fail.h"
#include "store/base/text.h"
#include "store/base/wait.h"

namespace tensord {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kMaxIdleConnections = 8;

/// The daemon ends a call when its connection closes. A forked child that had a copy of the socket
/// would keep it open, and with it the call and all that was sent. So a child closes every one.
class Connection {
 public:
  Connection() : channel(open_socket()) {}
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;

  ~Connection() {
    const std::lock_guard lock(all().mutex);
    all().sockets.erase(&socket);
    socket = {};
  }

  Fd socket;
  FrameChannel channel;

 private:
  struct All {
    std::mutex mutex;
    std::set<Fd*> sockets;
  };

  /// Never destroyed, because a client may outlive main().
  static All& all() {
    static All* const instance = [] {
      pthread_atfork([] { all().mutex.lock(); }, [] { all().mutex.unlock(); },
                     [] {
                       for (Fd* each : all().sockets) *each = {};
                       all().mutex.unlock();
                     });
      return new All;
    }();
    return *instance;
  }

  int open_socket() {
    const std::lock_guard lock(all().mutex);
    socket = Fd(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0), "cannot create a socket");
    all().sockets.insert(&socket);
    return socket.get();
  }
};

/// A daemon on demand does not count, because it stops for good.
bool had_daemon_lately(const fs::path& socket) {
  std::error_code missing;
  const auto touched = fs::last_write_time(lock_path(socket), missing);
  return !missing && socket.filename() != kOnDemandSocket &&
         fs::file_time_type::clock::now() - touched < std::chrono::seconds(10);
}

bool is_own_user(const Fd& socket) {
  ucred peer{};
  socklen_t size = sizeof(peer);
  return getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
         peer.uid == geteuid();
}

/// Keeps a pool of connections. Each call takes one for itself, so threads never wait for each
/// other.
class LocalTransport final : public Transport {
 public:
  explicit LocalTransport(const std::string& socket) : is_default_(socket.empty()) {
    paths_ = is_default_ ? user_sockets() : std::vector<fs::path>{socket};
    if (is_default_ && std::ranges::find(paths_, kSystemSocket) == paths_.end()) {
      paths_.emplace_back(kSystemSocket);
    }
    if (is_default_) std::ranges::copy(on_demand_sockets(), std::back_inserter(paths_));
  }

  void call(Method method, const std::string& request, const Fd* file, const Poll& poll,
            const OnReply& on_reply) override {
    // An exception closes the connection, which tells the daemon to stop.
    std::unique_ptr<Connection> connection = take(poll);
    Frame frame{Frame::Kind::call, static_cast<std::uint8_t>(method), request};
    if (file != nullptr) frame.descriptors.push_back(file->reopen());
    try {
      send(*connection, frame, poll);
      do {
        frame = connection->channel.receive(poll);
        if (frame.kind == Frame::Kind::reply || frame.kind == Frame::Kind::last_reply) {
          const std::vector<Fd> descriptors = std::move(frame.descriptors);
          on_reply(frame.message, {{&frame.data, 1}, descriptors});
        }
        if (frame.kind == Frame::Kind::reply) poll();
      } while (frame.kind == Frame::Kind::reply);
    } catch (const Disconnected&) {
      const std::lock_guard lock(mutex_);
      idle_.clear();
      throw Disconnected("the daemon closed the connection: it has stopped or crashed",
                         Disconnected::Sign::was_in_this_call);
    }
    std::optional<Error> error;
    if (frame.kind == Frame::Kind::error)
      error.emplace(frame.error_code(), std::string(frame.message));
    const std::lock_guard lock(mutex_);
    if (idle_.size() < kMaxIdleConnections) idle_.push_back(std::move(connection));
    if (error) throw Error(*error);
  }

 private:
  static void send(Connection& connection, const Frame& frame, const Poll& poll) {
    try {
      connection.channel.send(frame, poll);
    } catch (const Disconnected&) {
      // A daemon that turned this connection away has left its reason to be received.
    }
  }

  std::unique_ptr<Connection> take(const Poll& poll) {
    if (const std::lock_guard lock(mutex_); !idle_.empty()) {
      std::unique_ptr<Connection> connection = std::move(idle_.back());
      idle_.pop_back();
      return connection;
    }
    std::string tried;
    bool is_denied = false;
    bool was_there = false;
    for (const fs::path& path : paths_) {
      auto connection = std::make_unique<Connection>();
      const Fd& socket = connection->socket;
      const int failure = connect_socket(socket, path, poll);
      // Anyone could have made a default folder under /tmp first.
      if (failure == 0 && (!is_default_ || path == kSystemSocket || is_own_user(socket))) {
        return connection;
      }
      is_denied |= failure == EACCES;
      was_there |= failure != 0 && had_daemon_lately(path);
      if (is_default_ && failure == ENOENT && path.filename() == kOnDemandSocket) continue;
      tried += fmt::format(
          "{}unix:{} ({})", tried.empty() ? "" : ", ", printable(path.native()),
          failure == 0 ? "it is another user's" : std::generic_category().message(failure));
    }
    if (is_denied) {
      fail(ErrorCode::permission_denied,
           "cannot connect to {}. The daemon admits its own user, and the group that its --group "
           "names.",
           tried);
    }
    throw Disconnected(
        fmt::format(
            "no daemon answers at {}. Start one with \"tensord FOLDER\", or set TENSORD_ENDPOINT.",
            tried),
        was_there ? Disconnected::Sign::was_there_lately : Disconnected::Sign::none);
  }

  const bool is_default_;
  std::vector<fs::path> paths_;
  std::mutex mutex_;
  std::vector<std::unique_ptr<Connection>> idle_;
};

}  // namespace

std::unique_ptr<Transport> make_local_transport(const std::string& socket) {
  return std::make_unique<LocalTransport>(socket);
}

}  // namespace tensord
