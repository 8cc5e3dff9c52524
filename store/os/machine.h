// What the machine, and the cgroup that this process is in, allow.
#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

namespace tensord {

struct MemoryState {
  /// The lesser of RAM and the cgroup's limit.
  std::uint64_t total = 0;
  /// What can be allocated within that, counting the page cache as free.
  std::uint64_t available = 0;
  /// Shared memory that is charged against `total`.
  std::uint64_t shared = 0;

  /// 80% of the total, less the shared memory that is already there.
  std::uint64_t default_budget() const;

  /// What is available beyond a margin for other programs. Negative when memory is low.
  std::int64_t spare() const;
};

class MemoryGauge {
 public:
  /// `root` holds proc and sys.
  explicit MemoryGauge(std::filesystem::path root = "/");

  MemoryState read() const;

 private:
  std::filesystem::path root_;
  /// This process's cgroup and its ancestors, where they have a memory controller.
  std::vector<std::filesystem::path> groups_;
  bool unified_ = true;
};

/// The processors that this process may run on.
unsigned usable_cores();

/// The soft limit on open descriptors.
std::uint64_t descriptor_limit();

/// Raises it to the hard limit. Returns whether that was allowed.
bool raise_descriptor_limit();

}  // namespace tensord
