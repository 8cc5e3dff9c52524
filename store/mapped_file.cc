#include "store/mapped_file.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <sys/vfs.h>

#include <atomic>
#include <chrono>
#include <csignal>
#include <thread>

#include "store/os/unique_id.h"
#include "store/tensor/fail.h"
#include "store/tensor/text.h"

namespace tensord {
namespace {

using namespace std::chrono_literals;

std::int64_t nanoseconds(const timespec& time) {
  return static_cast<std::int64_t>(static_cast<std::uint64_t>(time.tv_sec) * 1'000'000'000 +
                                   time.tv_nsec);
}

/// NFS and SMB refuse a lease whenever their server has not granted one, writer or no writer.
bool is_local(const Fd& file) {
  struct statfs system {};
  fstatfs(file.get(), &system);
  const auto type = static_cast<std::uint32_t>(system.f_type);
  return type != NFS_SUPER_MAGIC && type != CIFS_SUPER_MAGIC && type != SMB2_SUPER_MAGIC;
}

/// A lease shows a writer that fstat does not. It can be had only by the file's owner or with
/// CAP_LEASE, so "no" proves nothing.
bool has_writer(const Fd& file) {
  // A writer that comes during the lease sends us a signal. This one is ignored by default.
  fcntl(file.get(), F_SETSIG, SIGURG);
  if (fcntl(file.get(), F_SETLEASE, F_RDLCK) != 0) return errno == EAGAIN && is_local(file);
  fcntl(file.get(), F_SETLEASE, F_UNLCK);
  return false;
}

/// Whether this process owns the file, or may act as if it did: only then can it set O_NOATIME.
bool is_own(const Fd& file) { return fcntl(file.get(), F_SETFL, O_NOATIME) == 0; }

/// The file's stamp, taken at a moment after which any write must alter it.
FileStamp settled_stamp(const Fd& file, const std::string& path) {
  for (int tries = 0; tries < 20; ++tries) {
    const FileStamp stamp = FileStamp::of(file);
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

FileStamp FileStamp::of(const struct stat& status) {
  return {status.st_dev,
          status.st_ino,
          static_cast<std::uint64_t>(status.st_size),
          status.st_nlink,
          nanoseconds(status.st_mtim),
          nanoseconds(status.st_ctim)};
}

FileStamp FileStamp::of(const Fd& file) {
  struct stat status {};
  if (fstat(file.get(), &status) != 0) fail_system("cannot read the file's status");
  return of(status);
}

MappedFile::MappedFile(const Fd& handle, std::string path)
    : path_(std::move(path)),
      file_(handle.reopen()),
      stamp_(settled_stamp(file_, path_)),
      mapping_(file_.get(), 0, stamp_.size, Mapping::Access::read),
      guard_(mapping_.bytes()),
      id_(unique_id()),
      is_own_(is_own(file_)),
      latest_(stamp_) {}

bool MappedFile::is_in_core(std::uint64_t offset) const {
  unsigned char flags = 0;
  mincore(&mapping_.bytes()[round_down(offset, page_size())], 1, &flags);
  return (flags & 1) != 0;
}

// mincore's "yes" means nothing for another user's file, so a read that may not wait confirms it.
// That read alone would not do: where it fails, it starts the disk, and FUSE has no such reads.
bool MappedFile::is_resident(std::uint64_t offset) const {
  char byte = 0;
  const iovec target{&byte, 1};
  return is_in_core(offset) &&
         (is_own_ || preadv2(file_.get(), &target, 1, static_cast<off_t>(offset), RWF_NOWAIT) == 1);
}

std::uint64_t MappedFile::resident_bytes() const {
  constexpr std::uint64_t kSamples = 1024;
  const std::uint64_t size = stamp_.size;
  const std::uint64_t step = round_up(size / kSamples + 1, page_size());
  std::uint64_t resident = 0;
  for (std::uint64_t at = 0; at < size; at += step) {
    if (is_in_core(at)) resident += std::min(step, size - at);
  }
  return resident;
}

MappedFile::Health MappedFile::health() const {
  std::unique_lock lock(mutex_);
  const FileStamp before = latest_;
  lock.unlock();
  struct stat status {};
  if (fstat(file_.get(), &status) != 0) return Health::unreadable;
  const FileStamp now = FileStamp::of(status);
  lock.lock();
  // Linking and unlinking, which a rename over the file does, move ctime and touch no data.
  const bool relinked = now.links != before.links;
  changed_ |= now.size != stamp_.size || now.modified_ns != stamp_.modified_ns ||
              (now.changed_ns != before.changed_ns && !relinked && now.links > 0);
  if (relinked) latest_ = now;
  if (changed_) return Health::changed;
  if (guard_.faulted()) return Health::unreadable;
  return now.links == 0 ? Health::deleted : Health::intact;
}

void MappedFile::check() const {
  const Health state = health();
  if (state == Health::changed) {
    fail(ErrorCode::changed, "{} changed, reopen the checkpoint", quote(path_));
  }
  if (state == Health::unreadable) {
    fail(ErrorCode::io, "{} could not be read: its disk or mount gave an I/O error", quote(path_));
  }
}

std::shared_ptr<const MappedFile> FileTable::map(const Fd& handle, const std::string& path) {
  const FileStamp stamp = FileStamp::of(handle);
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
    if (known && known->health() <= MappedFile::Health::deleted) return known;
    outdated = std::move(known);
    fresh = std::make_shared<const MappedFile>(handle, path);
  }
}

}  // namespace tensord
