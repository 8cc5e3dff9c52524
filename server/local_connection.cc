#include "server/local_connection.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>

#include "store/base/fail.h"
#include "store/base/text.h"
#include "store/os/frame.h"
#include "store/os/heap_meter.h"

namespace tensord {
namespace {

/// SO_PEERCRED has only the primary group.
bool has_supplementary_group(int socket, gid_t group) {
  socklen_t size = 0;
  getsockopt(socket, SOL_SOCKET, SO_PEERGROUPS, nullptr, &size);
  std::vector<gid_t> groups(size / sizeof(gid_t));
  return getsockopt(socket, SOL_SOCKET, SO_PEERGROUPS, groups.data(), &size) == 0 &&
         std::ranges::find(groups, group) != groups.end();
}

std::string name_of(const ucred& peer) {
  static std::atomic<std::uint64_t> connections = 0;
  // A peer in another pid namespace has no pid here.
  if (peer.pid == 0) return fmt::format("uid {} on connection {}", peer.uid, ++connections);
  try {
    return fmt::format("pid {} {}", peer.pid,
                       quote(trim(read_file(fmt::format("/proc/{}/comm", peer.pid)))));
  } catch (const Error&) {
    return fmt::format("pid {}", peer.pid);
  }
}

class LocalExchange final : public Exchange {
 public:
  LocalExchange(int socket, FrameChannel& channel, const Frame& call)
      : socket_(socket), channel_(channel), call_(call) {}

  const Fd* file() const override {
    return call_.descriptors.empty() ? nullptr : call_.descriptors.data();
  }

  void poll() override {
    if (has_gone()) fail(ErrorCode::cancelled, "the caller has gone");
  }

  // A worker cancels a call by closing its connection.
  bool has_gone() const override {
    pollfd watched{socket_, 0, 0};
    return ::poll(&watched, 1, 0) > 0;
  }

  void send(Reply reply) override {
    try {
      channel_.send({reply.is_last ? Frame::Kind::last_reply : Frame::Kind::reply, 0, reply.message,
                     reply.data.bytes, std::move(reply.descriptors)},
                    [this] { poll(); });
    } catch (const Disconnected&) {
      fail(ErrorCode::cancelled, "the caller has gone");
    }
    is_ended_ = reply.is_last;
  }

  bool is_ended() const { return is_ended_; }

 private:
  int socket_;
  FrameChannel& channel_;
  const Frame& call_;
  bool is_ended_ = false;
};

void serve(int socket, Service& service, std::optional<gid_t> group) {
  ucred peer{};
  socklen_t size = sizeof(peer);
  if (getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0) {
    fail_system("cannot identify the caller");
  }
  const bool is_owner = peer.uid == geteuid() || peer.uid == 0;
  if (!is_owner && !(group && (peer.gid == *group || has_supplementary_group(socket, *group)))) {
    fail(ErrorCode::permission_denied,
         "uid {} is neither the daemon's user nor in the group that its --group names", peer.uid);
  }
  const Clients::Visit visit(service.clients(), peer.pid, name_of(peer), "unix");
  const Caller caller{visit.id(), "unix", is_owner, /*shares_memory=*/true, peer.uid};

  FrameChannel channel(socket, /*most_descriptors=*/1);
  const Poll keep_waiting = [] {};
  while (true) {
    HeapMeter memory;
    const Frame call = memory.run([&] { return channel.receive(keep_waiting); });
    if (call.kind != Frame::Kind::call || call.code >= kMethodNames.size()) {
      fail(ErrorCode::unsupported, "the daemon knows no such call. Is it older than the client?");
    }
    LocalExchange exchange(socket, channel, call);
    try {
      service.call(static_cast<Method>(call.code), call.message, caller, exchange);
      if (!exchange.is_ended()) channel.send({Frame::Kind::end}, keep_waiting);
    } catch (const Error& error) {
      channel.send(Frame::of(error), keep_waiting);
    }
    channel.shrink();
  }
}

}  // namespace

void serve_connection(int socket, Service& service, std::optional<gid_t> group) {
  try {
    serve(socket, service, group);
  } catch (const Disconnected&) {
    // The usual end.
  } catch (const std::exception&) {
    turn_away(socket, current_error());
  }
}

void turn_away(int socket, const Error& error) {
  if (fcntl(socket, F_SETFL, O_NONBLOCK) != 0) return;
  try {
    FrameChannel(socket).send(Frame::of(error), [] { throw Disconnected("it is full"); });
  } catch (const Error&) {
    // The peer is not listening, and learns from the disconnection.
  }
}

}  // namespace tensord
