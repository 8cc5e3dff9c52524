#include "tests/bench/probes.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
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

/// The files of a checkpoint, cut into steps and laid out in memory one after the other.
struct Layout {
  struct Step {
    std::size_t file;
    std::uint64_t offset;
    std::uint64_t size;
    /// Where it lies in memory.
    std::uint64_t place;
  };

  Layout(const std::string& checkpoint, std::uint64_t step) {
    if (std::filesystem::is_directory(checkpoint)) {
      for (const auto& entry : std::filesystem::directory_iterator(checkpoint))
        paths.push_back(entry.path());
      std::ranges::sort(paths);
    } else {
      paths.push_back(checkpoint);
    }
    for (std::size_t file = 0; file < paths.size(); ++file) {
      const std::uint64_t length = std::filesystem::file_size(paths[file]);
      for (std::uint64_t at = 0; at < length; at += step)
        steps.push_back({file, at, std::min(step, length - at), size + at});
      size += round_up(length, page_size());
    }
  }

  /// Has `threads` threads take the steps in turn.
  template <typename Action>
  void in_steps(unsigned threads, const Action& action) const {
    std::atomic<std::size_t> next = 0;
    std::vector<std::jthread> all(threads);
    for (std::jthread& thread : all) {
      thread = std::jthread([&] {
        for (std::size_t i = 0; (i = next++) < steps.size();) action(steps[i]);
      });
    }
  }

  std::vector<std::string> paths;
  std::vector<Step> steps;
  std::uint64_t size = 0;
};

/// Reads each step to the address that `target` gives for it.
template <typename Target>
void read_steps(const Layout& layout, unsigned threads, int flags, const Target& target) {
  std::vector<Fd> files;
  files.reserve(layout.paths.size());
  for (const std::string& path : layout.paths) files.push_back(open_file(path, flags));
  layout.in_steps(threads, [&](const Layout::Step& step) {
    const ssize_t got =
        pread(files[step.file].get(), target(step), round_up(step.size, page_size()), step.offset);
    require(got == static_cast<ssize_t>(step.size), "the file is read");
  });
}

double read_through(const std::string& checkpoint, unsigned threads, int flags) {
  const Stopwatch watch;
  read_steps(Layout(checkpoint, kStep), threads, flags, [](const Layout::Step& /*step*/) {
    thread_local const auto buffer = allocate_private(kStep);
    return buffer.get();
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

double copy_to_huge_pages(const std::string& checkpoint, DType dtype) {
  const Stopwatch watch;
  const Layout layout(checkpoint, kStep);
  std::vector<Mapping> files(layout.paths.size());
  std::ranges::transform(layout.paths, files.begin(), map_file);
  const auto copy = allocate_private(byte_size(dtype, layout.size / 2));
  layout.in_steps(usable_cores(), [&](const Layout::Step& step) {
    convert(DType::bf16, &files[step.file].bytes()[step.offset], dtype,
            copy.get() + byte_size(dtype, step.place / 2), step.size / 2);
  });
  return watch.seconds();
}

double read_direct(const std::string& checkpoint) { return read_through(checkpoint, 8, O_DIRECT); }

double read_to_huge_pages(const std::string& checkpoint, unsigned threads, std::uint64_t step) {
  const Stopwatch watch;
  const Layout layout(checkpoint, step);
  const auto copy = allocate_private(layout.size);
  read_steps(layout, threads, O_DIRECT,
             [&](const Layout::Step& each) { return copy.get() + each.place; });
  return watch.seconds();
}

double read_sequential(const std::string& checkpoint) { return read_through(checkpoint, 1, 0); }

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
