#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "store/base/extent.h"
#include "store/base/weak_map.h"
#include "store/os/fault_guard.h"
#include "store/os/fd.h"
#include "store/os/ledger.h"
#include "store/os/mapping.h"
#include "store/os/watcher.h"

namespace tensord {

/// A network file system answers from its attribute cache, unless it is told to ask its server.
enum class Ask { cache, server };

/// What tells one state of a file from the next.
struct FileStamp {
  std::uint64_t device = 0;
  std::uint64_t inode = 0;
  std::uint64_t size = 0;
  std::uint64_t links = 0;
  std::int64_t modified_ns = 0;
  std::int64_t changed_ns = 0;

  /// Nothing, with errno set, if the file system gives an error.
  static std::optional<FileStamp> of(const Fd& file, Ask ask);
};

/// One version of a file, mapped read-only. Reading it never crashes, but the bytes count only if
/// check() passes afterwards.
class MappedFile {
 public:
  enum class Health { intact, deleted, changed, unreadable };

  /// `handle` may be an O_PATH descriptor. Throws if another process is writing the file.
  MappedFile(const Fd& handle, std::string path, Watcher& watcher);

  const std::string& path() const { return path_; }
  const Fd& descriptor() const { return file_; }
  const Mapping& mapping() const { return mapping_; }
  Bytes bytes() const { return mapping_.bytes(); }
  /// As it was at open.
  const FileStamp& stamp() const { return stamp_; }
  /// See file_system_identity.
  const std::string& file_system() const { return file_system_; }

  /// Unlike that of any other file or segment, of this daemon or another.
  std::uint64_t id() const { return id_; }

  /// Whether a byte is surely in the page cache. It never waits on the disk.
  bool is_resident(std::uint64_t offset) const;

  /// Whether a range is in the page cache, by two of its bytes.
  bool seems_resident(Extent extent) const {
    return is_resident((extent.begin + extent.end) / 2) && is_resident(extent.end - 1);
  }

  /// The pages of a range that are not known to be in the page cache.
  std::vector<Extent> absent(Extent extent) const;

  // These are advice, whose failure costs only time or memory.

  /// Has the kernel read a range into the page cache, and does not wait for it.
  void start_reading(Extent extent) const { start_reading(file_, extent); }
  static void start_reading(const Fd& file, Extent extent);
  /// Takes a range out of the page cache, unless another process has it mapped.
  void drop(Extent extent) const;
  /// Takes the huge pages that a range touches out of this process's page tables.
  void unmap(Extent extent) const;
  void prefer_huge_pages() const;

  /// How much of the file is in the page cache, estimated from a sample if the file is large.
  /// Of a file that this user could not write, the kernel says that all is.
  std::uint64_t resident_bytes() const;

  /// Asks the file system. `changed` and `unreadable` are final.
  Health health(Ask ask) const;

  /// What health last said, unless the file has been touched on this host since. An idle file costs
  /// its file system nothing.
  Health known_health() const;

  /// Throws unless all that has been read so far is the version that was opened.
  void check(Ask ask) const;

  /// Whether a read of the mapping has failed, and given zeros. It makes no system call.
  bool has_faulted() const { return guard_.faulted(); }

  /// For a read that failed. It throws that the file has changed, if it has.
  [[noreturn]] void fail_reading() const;

 private:
  /// The bytes are for this object, and for what the kernel keeps of an open, watched file.
  Reservation reservation_{Expense::indexes, {2048, 1}};
  std::string path_;
  Fd file_;
  std::shared_ptr<Watcher::Watch> watch_;
  mutable std::atomic<std::uint64_t> events_seen_;
  FileStamp stamp_;
  std::string file_system_;
  Mapping mapping_;
  FaultGuard guard_;
  std::uint64_t id_;
  bool is_own_;

  mutable std::mutex mutex_;
  mutable FileStamp latest_;
  mutable Health health_ = Health::intact;
};

/// A checkpoint's files, by number.
using Files = std::span<const std::shared_ptr<const MappedFile>>;

/// Keeps one mapping for each version of a file, however many paths and checkpoints lead to it.
class FileTable {
 public:
  std::shared_ptr<const MappedFile> map(const Fd& handle, const std::string& path);

 private:
  const std::shared_ptr<Watcher> watcher_ = std::make_shared<Watcher>();
  std::mutex mutex_;
  WeakMap<std::map<std::pair<std::uint64_t, std::uint64_t>, std::weak_ptr<const MappedFile>>>
      files_;
};

}  // namespace tensord
