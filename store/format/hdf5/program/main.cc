// tensord-hdf5 answers the store's requests on its standard input, until that closes.
//
// libhdf5 is not thread-safe, and on a damaged file it may crash, loop or allocate without end.
// So it runs here, under limits on memory and processor time that suit each request.
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <optional>

#include "store/base/fail.h"
#include "store/format/hdf5/program/dataset.h"
#include "store/format/hdf5/program/file.h"
#include "store/format/hdf5/program/listing.h"
#include "store/format/hdf5/program/lzf_filter.h"
#include "store/format/inflate.h"
#include "store/os/frame.h"

namespace tensord::hdf5 {
namespace {

constexpr std::uint64_t kBaseMemoryBytes = 192 << 20;
constexpr std::uint64_t kBaseSeconds = 3;
/// Slower than any filter.
constexpr std::uint64_t kBytesPerSecond = 4 << 20;

void require_success(int result) {
  if (result != 0) fail_system("the HDF5 helper cannot limit its own resources");
}

/// Allows `bytes` of heap beyond the base. Past that, allocations fail.
void limit_memory(std::uint64_t bytes) {
  rlimit limit{};
  require_success(getrlimit(RLIMIT_DATA, &limit));
  limit.rlim_cur = std::min<rlim_t>(kBaseMemoryBytes + bytes, limit.rlim_max);
#ifndef TENSORD_SANITISED  // A sanitiser reserves terabytes, which would count.
  require_success(setrlimit(RLIMIT_DATA, &limit));
#endif
}

/// Allows, from now, the processor time to decode `bytes`. Past that, SIGPROF ends the process.
void limit_time(std::uint64_t bytes) {
  const itimerval timer{{}, {static_cast<time_t>(kBaseSeconds + bytes / kBytesPerSecond), 0}};
  require_success(setitimer(ITIMER_PROF, &timer, nullptr));
}

Region region_of(const Fd& descriptor, const Place& place) {
  const Region packed = Region(descriptor.get(), place.offset + place.packed_size)
                            .part(place.offset, place.packed_size);
  return place.is_deflated != 0 ? inflated(packed, place.size) : packed.part(0, place.size);
}

/// The file of the last request, which the next is likely to name again.
struct OpenFile {
  OpenFile(Fd received, const Place& place)
      : serial(place.serial),
        descriptor(std::move(received)),
        file(open_file(region_of(descriptor, place))) {}

  std::uint64_t serial;
  Fd descriptor;
  Handle file;
  std::optional<DatasetReader> dataset;
};

class Server {
 public:
  /// Throws once the store has gone.
  void serve_one() {
    Frame call = channel_.receive([] {});
    try {
      if (call.descriptors.empty()) fail_system("the HDF5 helper was not given the file", EMFILE);
      answer(static_cast<Kind>(call.code), decode_query(call.message),
             std::move(call.descriptors[0]));
      channel_.send({Frame::Kind::end}, [] {});
    } catch (...) {
      channel_.send(Frame::of(current_error()), [] {});
    }
  }

 private:
  void send(Kind kind, std::string_view payload) {
    channel_.send({Frame::Kind::reply, static_cast<std::uint8_t>(kind), payload}, [] {});
  }

  void answer(Kind kind, const Query& query, Fd descriptor) {
    // In a deflated file, any step may have to inflate up to the end.
    const std::uint64_t seek_bytes = query.place.is_deflated != 0 ? query.place.size : 0;
    limit_time(seek_bytes);
    if (!open_ || open_->serial != query.place.serial) {
      open_.reset();
      limit_memory(0);
      open_.emplace(std::move(descriptor), query.place);
    }
    if (kind == Kind::list) {
      return list_contents(open_->file, [&](Kind frame, const std::string& payload) {
        send(frame, payload);
        limit_time(seek_bytes);
      });
    }
    std::optional<DatasetReader>& dataset = open_->dataset;
    if (!dataset || !dataset->suits(query)) {
      dataset.emplace(open_->file, query.path, query.cache_bytes);
      limit_memory(dataset->memory_bytes());
    }
    limit_time(seek_bytes + dataset->work_bytes(query.box));
    dataset->read(query.box, [&](Bytes bytes) { send(Kind::data, as_text(bytes)); });
  }

  FrameChannel channel_{STDIN_FILENO};
  std::optional<OpenFile> open_;
};

void prepare() {
  // A worker that embeds the store may have descriptors that are not closed on exec.
  syscall(SYS_close_range, STDERR_FILENO + 1, ~0U, 0);
  const rlimit no_core{};
  require_success(setrlimit(RLIMIT_CORE, &no_core));
  const int buffer_bytes = kMaxPayloadBytes;
  setsockopt(STDIN_FILENO, SOL_SOCKET, SO_SNDBUF, &buffer_bytes, sizeof(buffer_bytes));
  H5dont_atexit();
  H5Eset_auto2(H5E_DEFAULT, nullptr, nullptr);
  register_lzf_filter();
}

}  // namespace
}  // namespace tensord::hdf5

int main(int argc, char** argv) {
  if (argc != 2 || argv[1] != tensord::hdf5::kProtocolFlag) {
    std::fputs("tensord starts this program itself, to read HDF5 files.\n", stderr);
    return 2;
  }
  tensord::hdf5::Server server;
  try {
    tensord::hdf5::prepare();
    while (true) server.serve_one();
  } catch (const tensord::Disconnected&) {
    std::_Exit(0);
  } catch (const tensord::Error&) {
    std::_Exit(1);
  }
}
