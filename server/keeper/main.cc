// tensord-keeper holds descriptors for one daemon after another, as systemd's store does. It looks
// into none of them. It serves one daemon at a time, so it has read all that one sent before it
// answers the next.
#include <fmt/core.h>

#include <csignal>
#include <map>

#include "server/keeper/protocol.h"
#include "server/socket/socket_file.h"
#include "store/base/fail.h"
#include "store/base/text.h"
#include "store/os/frame.h"
#include "store/os/machine.h"

namespace tensord::keeper {
namespace {

constexpr const char* kUsage = R"(Keeps a tensord daemon's cache while that daemon restarts.
Usage: tensord-keeper SOCKET

Run it as the daemon's user, and give the daemon --keeper SOCKET.
)";

using Files = std::map<std::string, Fd, std::less<>>;

void hand_over(const Files& files, bool with_descriptors, FrameChannel& channel) {
  for (auto next = files.begin(); next != files.end();) {
    std::string names;
    Frame frame{Frame::Kind::reply};
    for (std::size_t count = 0; count < kMaxDescriptors && next != files.end(); ++count, ++next) {
      names += next->first + ':';
      if (with_descriptors) frame.descriptors.push_back(next->second.duplicate());
    }
    frame.message = names;
    channel.send(frame, [] {});
  }
  channel.send({Frame::Kind::end}, [] {});
}

[[noreturn]] void serve(const Fd& socket, Files& files) {
  if (!is_trusted_peer(socket.get())) fail(ErrorCode::permission_denied, "another user has called");
  FrameChannel channel(socket.get());
  hand_over(files, static_cast<Greeting>(channel.receive([] {}).code) == Greeting::wants_files,
            channel);
  while (true) {
    Frame notice = channel.receive([] {});
    if (notice.message.starts_with(kRemove)) {
      files.erase(std::string(notice.message.substr(kRemove.size())));
    } else if (notice.message.starts_with(kStore) && !notice.descriptors.empty()) {
      // Handing over takes some descriptors too.
      if (files.size() + 2 * kMaxDescriptors > descriptor_limit()) {
        fail_system("cannot keep another segment", EMFILE);
      }
      files[std::string(notice.message.substr(kStore.size()))] = std::move(notice.descriptors[0]);
    }
  }
}

[[noreturn]] void run(const std::string& path) {
  raise_descriptor_limit();
  std::signal(SIGHUP, SIG_IGN);
  // The first process of a container has no default for these.
  for (const int stop : {SIGTERM, SIGINT}) std::signal(stop, [](int) { _exit(0); });
  SocketFile socket_file(path, std::nullopt);
  const Fd listener = socket_file.listen();
  fmt::print(stderr, "tensord-keeper: ready on {}\n", printable(path));
  for (Files files;;) {
    const Fd socket(TEMP_FAILURE_RETRY(accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC)),
                    "cannot accept a daemon");
    try {
      serve(socket, files);
    } catch (const Disconnected&) {
      // The daemon has stopped, which is what all this is for.
    } catch (const Error& error) {
      fmt::print(stderr, "tensord-keeper: {}\n", error.what());
    }
  }
}

}  // namespace
}  // namespace tensord::keeper

int main(int argc, char** argv) {
  const std::string_view word = argc == 2 ? argv[1] : "";
  const bool wants_help = word == "--help" || word == "-h";
  if (wants_help || word == "--version") {
    std::fputs(wants_help ? tensord::keeper::kUsage : "tensord-keeper " TENSORD_VERSION "\n",
               stdout);
    return 0;
  }
  if (word.empty() || word.starts_with('-')) {
    std::fputs(tensord::keeper::kUsage, stderr);
    return 2;
  }
  try {
    tensord::keeper::run(argv[1]);
  } catch (const std::exception& error) {
    fmt::print(stderr, "tensord-keeper: {}\n", error.what());
    return 1;
  }
}
