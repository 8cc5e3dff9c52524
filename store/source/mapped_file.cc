#include "store/source/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <sys/uio.h>

#include <atomic>
#include <chrono>
#include <csignal>
#include <thread>

#include "store/base/fail.h"
#include "store/base/text.h"
#include "store/base/unique_id.h"
#include "store/os/file_system.h"

namespace tensord {
namespace {

using namespace std::chrono_literals;

template <typename Time>
std::int64_t nanoseconds(const Time& time) {
  return static_cast<std::int64_t>(static_cast<std::uint64_t>(time.tv_sec) * 1'000'000'000 +
                                   time.tv_nsec);
}

FileStamp stamp_of(const Fd& file, Ask ask) {
  const std::optional<FileStamp> stamp = FileStamp::of(file, ask);
  if (!stamp) fail_system("cannot read the file's status");
  return *stamp;
}

[[noreturn]] void refuse_unreadable(const std::string& path) {
  fail(ErrorCode::io, "{} could not be read: its disk or mount gave an I/O error", quote(path));
}

/// A lease shows a writer that fstat does not. It can be had only by the file's owner or with
/// CAP_LEASE, so "no" proves nothing.
bool has_writer(const Fd& file) {
  // A writer that comes during the lease sends us a signal. This one is ignored by default.
  if (fcntl(file.get(), F_SETSIG, SIGURG) != 0) return false;
  // NFS and SMB refuse a lease whenever their server has not granted one, writer or no writer.
  if (fcntl(file.get(), F_SETLEASE, F_RDLCK) != 0) return errno == EAGAIN && !is_on_network(file);
  // A lease that stayed would block writers. EAGAIN means that one has already broken it.
  if (fcntl(file.get(), F_SETLEASE, F_UNLCK) != 0 && errno != EAGAIN) {
    fail_system("cannot end the lease on the file");
  }
  return false;
}

/// Whether this process owns the file, or may act as if it did: only then can it set O_NOATIME.
bool is_own(const Fd& file) { return fcntl(file.get(), F_SETFL, O_NOATIME) == 0; }

/// The file's stamp, taken at a moment after which any write must alter it. FileTable has just
/// asked the server.
FileStamp settled_stamp(const Fd& file, const std::string& path) {
  for (int tries = 0; tries < 20; ++tries) {
    const FileStamp stamp = stamp_of(file, Ask::cache);
    // File times may advance only with the kernel's tick, so a write in this tick would not show.
    timespec tick{};
    clock_gettime(CLOCK_REALTIME_COARSE, &tick);
    const std::chrono::nanoseconds age(nanoseconds(tick) - stamp.changed_ns);
    if ((age > 0ns || age < -20ms) && !has_writer(file)) return stamp;
    std::this_thread::sleep_for(1ms * (1 + tries));
  }
  fail(ErrorCode::changed, "{} is open for writing. Try again when the writer has closed it.",
       quote(path));
}

}  // namespace

std::optional<FileStamp> FileStamp::of(const Fd& file, Ask ask) {
  struct statx status {};
  if (statx(file.get(), "", AT_EMPTY_PATH | (ask == Ask::server ? AT_STATX_FORCE_SYNC : 0),
            STATX_BASIC_STATS, &status) != 0) {
    return std::nullopt;
  }
  return FileStamp{makedev(status.stx_dev_major, status.stx_dev_minor),
                   status.stx_ino,
                   status.stx_size,
                   status.stx_nlink,
                   nanoseconds(status.stx_mtime),
                   nanoseconds(status.stx_ctime)};
}

MappedFile::MappedFile(const Fd& handle, std::string path, Watcher& watcher)
    : path_(std::move(path)),
      file_(handle.reopen()),
      watch_(watcher.watch(file_)),
      events_seen_(watch_->events()),
      stamp_(settled_stamp(file_, path_)),
      file_system_(file_system_identity(file_)),
      mapping_(file_.get(), 0, stamp_.size, Mapping::Access::read),
      guard_(mapping_.bytes()),
      id_(unique_id()),
      is_own_(is_own(file_)),
      latest_(stamp_) {
  // A fault would read far more than most headers, and in small pages.
  constexpr std::uint64_t kUsualHeader = 32 << 10;
  start_reading({0, kUsualHeader});
}

// mincore's "yes" means nothing for another user's file, so a read that may not wait confirms it.
// That read alone would not do: where it fails, it starts the disk, and FUSE has no such reads.
bool MappedFile::is_resident(std::uint64_t offset) const {
  char byte = 0;
  const iovec target{&byte, 1};
  return mapping_.is_in_core(offset) &&
         (is_own_ || preadv2(file_.get(), &target, 1, static_cast<off_t>(offset), RWF_NOWAIT) == 1);
}

std::vector<Extent> MappedFile::absent(Extent extent) const {
  std::vector<unsigned char> flags(round_up(extent.size(), page_size()) / page_size());
  if (!is_own_ || mincore(&mapping_.bytes()[extent.begin], extent.size(), flags.data()) != 0) {
    return {extent};
  }
  std::vector<Extent> found;
  for (std::size_t i = 0; i < flags.size(); ++i) {
    if ((flags[i] & 1) != 0) continue;
    const std::uint64_t page = extent.begin + i * page_size();
    if (found.empty() || found.back().end != page) found.push_back({page, page});
    found.back().end += page_size();
  }
  return found;
}

void MappedFile::start_reading(const Fd& file, Extent extent) {
  // One call reads no more than the mount's read-ahead, which is at least this.
  constexpr std::uint64_t kStep = 128 << 10;
  for (std::uint64_t at = round_down(extent.begin, page_size()); at < extent.end; at += kStep) {
    posix_fadvise(file.get(), at, std::min(kStep, extent.end - at), POSIX_FADV_WILLNEED);
  }
}

void MappedFile::drop(Extent extent) const {
  unmap(extent);
  posix_fadvise(file_.get(), extent.begin, extent.size(), POSIX_FADV_DONTNEED);
}

void MappedFile::unmap(Extent extent) const {
  mapping_.advise(round_down(extent.begin, kHugePage), round_up(extent.end, kHugePage),
                  MADV_DONTNEED);
}

void MappedFile::prefer_huge_pages() const { mapping_.advise(0, stamp_.size, MADV_HUGEPAGE); }

std::uint64_t MappedFile::resident_bytes() const {
  constexpr std::uint64_t kSamples = 1024;
  const std::uint64_t size = stamp_.size;
  const std::uint64_t step = round_up(size / kSamples + 1, page_size());
  std::uint64_t resident = 0;
  for (std::uint64_t at = 0; at < size; at += step) {
    if (mapping_.is_in_core(at)) resident += std::min(step, size - at);
  }
  return resident;
}

MappedFile::Health MappedFile::health(Ask ask) const {
  std::unique_lock lock(mutex_);
  const FileStamp before = latest_;
  lock.unlock();
  const std::optional<FileStamp> answer = FileStamp::of(file_, ask);
  lock.lock();
  if (health_ == Health::changed) return health_;
  if (!answer) return health_ = Health::unreadable;
  const FileStamp& now = *answer;
  // Linking and unlinking, which a rename over the file does, move ctime and touch no data.
  const bool relinked = now.links != before.links;
  const bool has_changed = now.size != stamp_.size || now.modified_ns != stamp_.modified_ns ||
                           (now.changed_ns != before.changed_ns && !relinked && now.links > 0);
  if (relinked) latest_ = now;
  if (has_changed) return health_ = Health::changed;
  if (guard_.faulted()) return health_ = Health::unreadable;
  return health_ = now.links == 0 ? Health::deleted : Health::intact;
}

MappedFile::Health MappedFile::known_health() const {
  const std::uint64_t events = watch_->events();
  if (events_seen_.exchange(events) != events || guard_.faulted()) return health(Ask::cache);
  const std::lock_guard lock(mutex_);
  return health_;
}

void MappedFile::check(Ask ask) const {
  const Health state = health(ask);
  if (state == Health::changed) {
    fail(ErrorCode::changed, "{} changed, reopen the checkpoint", quote(path_));
  }
  if (state == Health::unreadable) refuse_unreadable(path_);
}

void MappedFile::fail_reading() const {
  check(Ask::server);
  refuse_unreadable(path_);
}

std::shared_ptr<const MappedFile> FileTable::map(const Fd& handle, const std::string& path) {
  const FileStamp stamp = stamp_of(handle, Ask::server);
  const std::pair key(stamp.device, stamp.inode);
  std::shared_ptr<const MappedFile> fresh;
  std::shared_ptr<const MappedFile> outdated;
  while (true) {
    std::unique_lock lock(mutex_);
    std::shared_ptr<const MappedFile> known = files_[key].lock();
    if (fresh && (!known || known == outdated)) {
      files_[key] = fresh;
      files_.prune();
      return fresh;
    }
    lock.unlock();
    // An object-store mount gives a new upload the old inode number, and shows an open descriptor
    // the old object.
    const bool is_same = known && known->stamp().size == stamp.size &&
                         known->stamp().modified_ns == stamp.modified_ns;
    if (is_same && known->health(Ask::cache) <= MappedFile::Health::deleted) return known;
    outdated = std::move(known);
    fresh = std::make_shared<const MappedFile>(handle, path, *watcher_);
  }
}

}  // namespace tensord
