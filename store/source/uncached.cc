#include "store/source/uncached.h"

#include <fcntl.h>
#include <unistd.h>

#include <chrono>
#include <vector>

namespace tensord {
namespace {

/// One sequence of reads, on an `open` of its own.
class Stream {
 public:
  explicit Stream(const MappedFile& file)
      : file_(file),
        own_(open(file.descriptor().proc_path().c_str(), O_RDONLY | O_CLOEXEC | O_DIRECT)) {
    if (!own_) go_through_cache();
  }

  /// The kernel sends the parts of one call to the storage all at once.
  void read(std::uint64_t offset, std::span<std::byte> out) {
    const std::uint64_t size = file_.bytes().size();
    const Extent extent{offset, std::clamp(size, offset, offset + out.size())};
    if (extent.size() == 0) return;
    out = out.first(round_up(extent.size(), page_size()));
    if (is_direct_) {
      if (read_fully(extent, out)) return;
      if (errno != EINVAL) file_.fail_reading();
      go_through_cache();
    }
    const std::vector<Extent> absent = file_.absent(extent);
    MappedFile::start_reading(own_, extent);
    if (!read_fully(extent, out)) file_.fail_reading();
    for (const Extent brought_in : absent) file_.drop(brought_in);
  }

 private:
  /// For a file system that refuses O_DIRECT.
  void go_through_cache() {
    own_ = file_.descriptor().reopen();
    is_direct_ = false;
    // Pages that the kernel read ahead would pass for someone else's, and stay.
    posix_fadvise(own_.get(), 0, 0, POSIX_FADV_RANDOM);
  }

  /// If it fails, errno says why.
  bool read_fully(Extent extent, std::span<std::byte> out) const {
    for (std::uint64_t done = 0; done < extent.size();) {
      const ssize_t got = TEMP_FAILURE_RETRY(pread(own_.get(), &out[done], out.size() - done,
                                                   static_cast<off_t>(extent.begin + done)));
      if (got == 0) errno = EIO;
      if (got <= 0) return false;
      done += got;
    }
    return true;
  }

  const MappedFile& file_;
  Fd own_;
  bool is_direct_ = true;
};

}  // namespace

StorageKind probe_storage(const MappedFile& file, std::uint64_t offset) {
  const std::shared_ptr<std::byte> buffer = reserve_private(page_size());
  const auto is_slow = [&](Stream& stream) {
    constexpr std::chrono::microseconds kRoundTrip{400};
    const auto start = std::chrono::steady_clock::now();
    stream.read(std::exchange(offset, offset + page_size()), {buffer.get(), page_size()});
    return std::chrono::steady_clock::now() - start > kRoundTrip;
  };
  Stream first(file);
  // This one may include a seek. Each later test is made twice, since a busy host can delay one.
  if (!is_slow(first)) return StorageKind::near;
  int slow_reads = 0;
  while (slow_reads < 2 && is_slow(first)) ++slow_reads;
  if (slow_reads == 2) return StorageKind::distant;
  for (int tries = 0; tries < 2; ++tries) {
    if (Stream fresh(file); !is_slow(fresh)) return StorageKind::near;
  }
  return StorageKind::downloads;
}

void read_uncached(const MappedFile& file, StorageKind kind, std::uint64_t offset,
                   std::span<std::byte> out) {
  // The largest read that every FUSE mount gets as one request.
  constexpr std::size_t kOneRequest = 128 << 10;
  const std::size_t step = kind == StorageKind::downloads ? kOneRequest : out.size();
  Stream stream(file);
  for (std::size_t done = 0; done < out.size(); done += step) {
    stream.read(offset + done, out.subspan(done, std::min(step, out.size() - done)));
  }
}

}  // namespace tensord
