// What the machine, and the cgroup that this process is in, allow.
#pragma once

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <vector>

namespace tensord {

struct MemoryState {
  /// The lesser of RAM and the cgroup's limit, or its threshold for throttling.
  std::uint64_t total = 0;
  /// What can be allocated within that, counting the page cache as free.
  std::uint64_t available = 0;
  /// What this process has of its own: its heap, stacks and page tables.
  std::uint64_t own = 0;
};

/// This process's cgroup for one controller, and its ancestors. `root` holds proc and sys.
struct Cgroups {
  Cgroups(const std::filesystem::path& root, const std::string& controller);

  /// One of a group's files, by its names in the two versions. Empty if the group lacks it.
  std::string read(const std::filesystem::path& folder, const char* v2, const char* v1) const;

  std::vector<std::filesystem::path> folders;
  bool is_unified = true;
};

class MemoryGauge {
 public:
  /// `root` holds proc and sys.
  explicit MemoryGauge(std::filesystem::path root = "/");

  MemoryState read() const;

 private:
  std::filesystem::path root_;
  Cgroups groups_;
};

/// The processors that this process may run on or, if that is less, its cgroup's quota, rounded up.
unsigned usable_cores(const std::filesystem::path& root = "/");

/// The soft limit on open descriptors.
std::uint64_t descriptor_limit();

std::uint64_t open_descriptors();

/// Raises the soft limit to the hard limit. Returns whether that was allowed.
bool raise_descriptor_limit();

/// For plain copying and comparing, of which more threads than this get no more done.
inline std::size_t copying_threads() { return std::min<std::size_t>(usable_cores(), 8); }

}  // namespace tensord
