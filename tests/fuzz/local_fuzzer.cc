// Plays the input to the local front end as a worker's side of a connection: the frames, the
// messages in them, and the calls that they make on a small checkpoint.
#include <sys/socket.h>

#include <array>
#include <thread>

#include "server/local_connection.h"
#include "store/source/file_source.h"

namespace {

using namespace tensord;

StoreOptions options() {
  ledger().set_budget(1 << 20);
  StoreOptions made;
  made.sources.push_back(
      std::make_unique<FileSource>(Roots({{TENSORD_CHECKPOINT}}, [](const std::string&) {})));
  return made;
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  std::array<int, 2> ends{};
  socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data());
  const Fd worker(ends[0]);
  const Fd daemon(ends[1]);
  send(worker.get(), data, size, MSG_DONTWAIT);
  shutdown(worker.get(), SHUT_WR);
  const std::jthread reader([&] {
    std::array<char, 4096> ignored{};
    while (recv(worker.get(), ignored.data(), ignored.size(), 0) > 0) continue;
  });
  Service service(options(), nullptr);
  serve_connection(daemon.get(), service, std::nullopt);
  shutdown(daemon.get(), SHUT_RDWR);
  return 0;
}
