#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

namespace tensord::test {

/// A real memory cgroup, below this process's own, with no swap. It must outlast its processes.
class MemoryGroup {
 public:
  explicit MemoryGroup(std::uint64_t limit);
  MemoryGroup(const MemoryGroup&) = delete;
  MemoryGroup& operator=(const MemoryGroup&) = delete;
  ~MemoryGroup();

  /// Why none can be made here. Empty if one can.
  static std::string obstacle();

  /// Moves the calling process into it.
  void enter() const;
  void set_limit(std::uint64_t bytes) const;

  /// How many processes the kernel has killed in it.
  std::uint64_t kills() const;
  /// What it is charged, but for the page cache.
  std::uint64_t charged() const;

 private:
  std::uint64_t field(const char* file, const std::string& key) const;

  bool is_unified_;
  std::filesystem::path folder_;
};

}  // namespace tensord::test
