#include "tests/bench/probes.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include <atomic>
#include <filesystem>
#include <thread>

#include "store/os/machine.h"
#include "store/os/mapping.h"
#include "store/tensor/convert.h"
#include "tests/bench/measure.h"
#include "tests/support/process.h"

namespace tensord::test {
namespace {

constexpr std::uint64_t kStep = 2 * kHugePage;

Fd open_file(const std::string& path, int flags = 0) {
  return {open(path.c_str(), O_RDONLY | O_CLOEXEC | flags), path};
}

Mapping map_file(const std::string& path) {
  Mapping mapping(open_file(path).get(), 0, std::filesystem::file_size(path),
                  Mapping::Access::read);
  mapping.advise(0, mapping.bytes().size(), MADV_HUGEPAGE);
  return mapping;
}

/// Has `threads` threads take the steps of `size` bytes in turn.
template <typename Step>
void in_steps(unsigned threads, std::uint64_t size, const Step& step) {
  std::atomic<std::uint64_t> next = 0;
  std::vector<std::jthread> all(threads);
  for (std::jthread& thread : all) {
    thread = std::jthread([&] {
      for (std::uint64_t at = 0; (at = next.fetch_add(kStep)) < size;)
        step(at, std::min(kStep, size - at));
    });
  }
}

double read_through(const std::string& path, unsigned threads, int flags) {
  const Stopwatch watch;
  const Fd file = open_file(path, flags);
  in_steps(threads, std::filesystem::file_size(path), [&](std::uint64_t at, std::uint64_t size) {
    thread_local const auto buffer = allocate_private(kStep);
    require(pread(file.get(), buffer.get(), kStep, at) == static_cast<ssize_t>(size),
            "the file is read");
  });
  return watch.seconds();
}

}  // namespace

double map_and_read(const std::string& path) {
  const Stopwatch watch;
  const Mapping file = map_file(path);
  touch(file.bytes());
  return watch.seconds();
}

double copy_to_huge_pages(const std::string& path, DType dtype) {
  const Stopwatch watch;
  const Mapping file = map_file(path);
  const auto copy = allocate_private(byte_size(dtype, std::ssize(file.bytes()) / 2));
  in_steps(usable_cores(), file.bytes().size(), [&](std::uint64_t at, std::uint64_t size) {
    convert(DType::bf16, &file.bytes()[at], dtype, copy.get() + byte_size(dtype, at / 2), size / 2);
  });
  return watch.seconds();
}

double read_direct(const std::string& path) { return read_through(path, 8, O_DIRECT); }

double read_sequential(const std::string& path) { return read_through(path, 1, 0); }

double send_over_tcp(const std::string& path) {
  const Fd listener(socket(AF_INET, SOCK_STREAM, 0), "socket");
  sockaddr_in address{AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {}};
  socklen_t length = sizeof(address);
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  require(bind(listener.get(), generic, length) == 0 && listen(listener.get(), 1) == 0 &&
              getsockname(listener.get(), generic, &length) == 0,
          "loopback listens");
  const Process sender([&] {
    const Fd peer(accept(listener.get(), nullptr, nullptr), "accept");
    const Mapping file = map_file(path);
    for (auto rest = file.bytes(); !rest.empty();) {
      const ssize_t sent = send(peer.get(), rest.data(), rest.size(), 0);
      require(sent > 0, "the bytes are sent");
      rest = rest.subspan(sent);
    }
  });

  const Stopwatch watch;
  const Fd connection(socket(AF_INET, SOCK_STREAM, 0), "socket");
  require(connect(connection.get(), generic, length) == 0, "loopback connects");
  const std::uint64_t size = std::filesystem::file_size(path);
  const auto copy = allocate_private(size);
  for (std::uint64_t at = 0; at < size;) {
    const ssize_t got = recv(connection.get(), copy.get() + at, size - at, 0);
    require(got > 0, "the bytes arrive");
    at += got;
  }
  return watch.seconds();
}

double unix_round_trip() {
  constexpr int kTrips = 5000;
  std::array<int, 2> ends{};
  socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data());
  const Fd near(ends[0]);
  const Fd far(ends[1]);
  std::array<char, 64> message{};
  const Process echo([&] {
    while (recv(far.get(), message.data(), message.size(), 0) > 0)
      send(far.get(), message.data(), message.size(), 0);
  });
  const Stopwatch watch;
  for (int i = 0; i < kTrips; ++i) {
    send(near.get(), message.data(), message.size(), 0);
    recv(near.get(), message.data(), message.size(), 0);
  }
  return watch.seconds() / kTrips;
}

}  // namespace tensord::test
