// A folder behind faulty_fs, whose reads a test can log, hang and fail.
#pragma once

#include <unistd.h>

#include <sstream>

#include "tests/support/process.h"
#include "tests/support/sample.h"

namespace tensord::test {

inline bool lacks_fuse() { return access("/dev/fuse", R_OK | W_OK) != 0; }

struct FaultyMount {
  explicit FaultyMount(bool has_one_head = false)
      : file_system([&] {
          Words command{FAULTY_FS, disk.path(), mount.path()};
          if (has_one_head) command.emplace_back("one-head");
          exec(command);
        }) {
    set("mounted");
    require(eventually([&] { return std::filesystem::exists(mount / "mounted"); }), "it mounts");
  }

  ~FaultyMount() {
    let_go();
    file_system.kill(SIGTERM);
  }

  void set(const char* flag) const { write_file(disk / flag, ""); }
  void clear(const char* flag) const { std::filesystem::remove(disk / flag); }
  void let_go() const {
    for (const char* flag : {"hang", "freeze"}) clear(flag);
  }

  struct Reads {
    std::uint64_t bytes = 0;
    int seeks = 0;
    std::int64_t most_files_at_once = 0;
    /// At a file's status.
    int looks = 0;
  };

  /// What the disk has done for `action`. Reads that are in flight together can swap places, so
  /// only a jump of more than 4 MiB counts as a seek.
  Reads reads_for(const std::function<void()>& action) const {
    set("reads");
    action();
    Reads reads;
    std::istringstream lines(read_file(disk / "reads"));
    for (std::int64_t offset = 0, size = 0, files = 0, head = 0;
         lines >> offset >> size >> files;) {
      if (offset < 0) {
        ++reads.looks;
        continue;
      }
      reads.bytes += size;
      reads.seeks += std::abs(offset - std::exchange(head, offset + size)) > 4 << 20 ? 1 : 0;
      reads.most_files_at_once = std::max(reads.most_files_at_once, files);
    }
    return reads;
  }

  const TempDir disk;
  const TempDir mount;
  Process file_system;
};

}  // namespace tensord::test
