#include "store/os/machine.h"

#include <sched.h>
#include <sys/resource.h>

#include <algorithm>
#include <charconv>
#include <limits>
#include <sstream>

#include "store/base/fail.h"
#include "store/base/text.h"
#include "store/os/fd.h"

namespace tensord {
namespace {

namespace fs = std::filesystem;

/// The number that `text` starts with. A cgroup's "max" is the largest there is.
std::uint64_t number(std::string_view text) {
  std::uint64_t value = std::numeric_limits<std::uint64_t>::max();
  text = trim(text);
  std::from_chars(text.begin(), text.end(), value);
  return value;
}

/// The number after `key` at the start of a line, or 0.
std::uint64_t field(const std::string& table, const std::string& key) {
  const std::size_t at = ('\n' + table).find('\n' + key + ' ');
  return at == std::string::npos ? 0 : number(std::string_view(table).substr(at + key.size()));
}

std::uint64_t less(std::uint64_t a, std::uint64_t b) { return a - std::min(a, b); }

}  // namespace

std::uint64_t MemoryState::default_budget() const { return less(total / 5 * 4, shared); }

std::int64_t MemoryState::spare() const {
  const std::uint64_t margin = std::min<std::uint64_t>(total / 10, std::uint64_t{8} << 30);
  return static_cast<std::int64_t>(available) - static_cast<std::int64_t>(margin);
}

MemoryGauge::MemoryGauge(fs::path root) : root_(std::move(root)) {
  std::error_code ignored;
  if (!fs::exists(root_ / "proc/self/cgroup", ignored)) return;
  std::istringstream lines(read_file(root_ / "proc/self/cgroup"));
  fs::path group;
  for (std::string line; unified_ && std::getline(lines, line);) {
    unified_ = line.find(":memory:") == std::string::npos;
    if (!unified_ || line.starts_with("0::")) group = line.substr(line.find(":/") + 2);
  }
  // A container may see only its own cgroup, at the top of the mount.
  const fs::path top = root_ / (unified_ ? "sys/fs/cgroup" : "sys/fs/cgroup/memory");
  for (;; group = group.parent_path()) {
    if (fs::exists(top / group / (unified_ ? "memory.max" : "memory.limit_in_bytes"), ignored)) {
      groups_.push_back(top / group);
    }
    if (group.empty()) break;
  }
}

MemoryState MemoryGauge::read() const {
  const std::string machine = read_file(root_ / "proc/meminfo");
  const std::uint64_t ram = field(machine, "MemTotal:") << 10;
  MemoryState state{ram, field(machine, "MemAvailable:") << 10, field(machine, "Shmem:") << 10};
  for (const fs::path& group : groups_) {
    const auto file = [&](const char* v2, const char* v1) {
      return read_file(group / (unified_ ? v2 : v1));
    };
    const std::uint64_t limit = number(file("memory.max", "memory.limit_in_bytes"));
    if (limit >= ram) continue;
    const std::string stat = file("memory.stat", "memory.stat");
    const std::string prefix = unified_ ? "" : "total_";
    const std::uint64_t used =
        less(number(file("memory.current", "memory.usage_in_bytes")),
             field(stat, prefix + "active_file") + field(stat, prefix + "inactive_file"));
    state.available = std::min(state.available, less(limit, used));
    if (limit < state.total) {
      state.total = limit;
      state.shared = field(stat, prefix + "shmem");
    }
  }
  return state;
}

unsigned usable_cores() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof(cores), &cores) == 0 ? CPU_COUNT(&cores) : CPU_SETSIZE;
}

std::uint64_t descriptor_limit() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) fail_system("cannot read the limit on descriptors");
  return limit.rlim_cur;
}

bool raise_descriptor_limit() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return false;
  limit.rlim_cur = limit.rlim_max;
  return setrlimit(RLIMIT_NOFILE, &limit) == 0;
}

}  // namespace tensord
