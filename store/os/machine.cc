#include "store/os/machine.h"

#include <sched.h>
#include <sys/resource.h>

#include <algorithm>
#include <charconv>
#include <limits>
#include <sstream>
#include <thread>

#include "store/base/fail.h"
#include "store/base/text.h"
#include "store/os/fd.h"

namespace tensord {
namespace {

namespace fs = std::filesystem;

constexpr std::uint64_t kNoLimit = std::numeric_limits<std::uint64_t>::max();

/// The number that `text` starts with, or else kNoLimit.
std::uint64_t number(std::string_view text) {
  std::uint64_t value = kNoLimit;
  text = trim(text);
  std::from_chars(text.begin(), text.end(), value);
  return value;
}

/// The number after `key` at the start of a line, or 0.
std::uint64_t field(const std::string& table, const std::string& key) {
  const std::size_t at = ('\n' + table).find('\n' + key);
  return at == std::string::npos ? 0 : number(std::string_view(table).substr(at + key.size()));
}

std::uint64_t less(std::uint64_t a, std::uint64_t b) { return a - std::min(a, b); }

}  // namespace

Cgroups::Cgroups(const fs::path& root, const std::string& controller) {
  std::error_code ignored;
  if (!fs::exists(root / "proc/self/cgroup", ignored)) return;
  std::istringstream lines(read_file(root / "proc/self/cgroup"));
  fs::path group;
  // A line is "NUMBER:CONTROLLER,CONTROLLER:/GROUP", and "0::/GROUP" for version 2.
  for (std::string line; is_unified && std::getline(lines, line);) {
    const std::size_t path = line.find(":/");
    std::string controllers = line.substr(0, path + 1);
    std::ranges::replace(controllers, ':', ',');
    is_unified = controllers.find(',' + controller + ',') == std::string::npos;
    if (!is_unified || line.starts_with("0::")) group = line.substr(path + 2);
  }
  // A container may see only its own cgroup, at the top of the mount.
  const fs::path top = root / "sys/fs/cgroup" / (is_unified ? "" : controller);
  for (;; group = group.parent_path()) {
    folders.push_back(top / group);
    if (group.empty()) break;
  }
}

std::string Cgroups::read(const fs::path& folder, const char* v2, const char* v1) const {
  std::error_code ignored;
  const fs::path file = folder / (is_unified ? v2 : v1);
  return fs::exists(file, ignored) ? read_file(file) : "";
}

MemoryGauge::MemoryGauge(fs::path root) : root_(std::move(root)), groups_(root_, "memory") {}

MemoryState MemoryGauge::read() const {
  const std::string machine = read_file(root_ / "proc/meminfo");
  const std::uint64_t ram = field(machine, "MemTotal:") << 10;
  const std::string process = read_file(root_ / "proc/self/status");
  MemoryState state{ram, field(machine, "MemAvailable:") << 10,
                    (field(process, "RssAnon:") + field(process, "VmPTE:")) << 10};
  for (const fs::path& group : groups_.folders) {
    const auto file = [&](const char* v2, const char* v1) { return groups_.read(group, v2, v1); };
    std::uint64_t limit = number(file("memory.max", "memory.limit_in_bytes"));
    // Shared memory cannot be reclaimed without swap, so past this the group all but stops.
    if (groups_.is_unified) limit = std::min(limit, number(file("memory.high", "")));
    if (limit >= ram) continue;
    const std::string stat = file("memory.stat", "memory.stat");
    const std::string prefix = groups_.is_unified ? "" : "total_";
    const std::uint64_t used =
        less(number(file("memory.current", "memory.usage_in_bytes")),
             field(stat, prefix + "active_file ") + field(stat, prefix + "inactive_file "));
    state.available = std::min(state.available, less(limit, used));
    state.total = std::min(state.total, limit);
  }
  return state;
}

unsigned usable_cores(const fs::path& root) {
  cpu_set_t allowed;
  std::uint64_t cores = sched_getaffinity(0, sizeof(allowed), &allowed) == 0
                            ? CPU_COUNT(&allowed)
                            : std::max(std::thread::hardware_concurrency(), 1U);
  const Cgroups groups(root, "cpu");
  for (const fs::path& group : groups.folders) {
    // Version 2 has "QUOTA PERIOD" in one file. No quota is "max" there, and -1 in version 1.
    const std::uint64_t quota = number(groups.read(group, "cpu.max", "cpu.cfs_quota_us"));
    const std::string text = groups.read(group, "cpu.max", "cpu.cfs_period_us");
    const std::uint64_t period =
        std::max<std::uint64_t>(number(text.substr(text.find(' ') + 1)), 1);
    if (quota != kNoLimit)
      cores = std::clamp<std::uint64_t>((quota + period - 1) / period, 1, cores);
  }
  return cores;
}

std::uint64_t descriptor_limit() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) fail_system("cannot read the limit on descriptors");
  return limit.rlim_cur;
}

std::uint64_t open_descriptors() {
  return std::distance(fs::directory_iterator("/proc/self/fd"), {}) - 1;  // Less the listing's own.
}

bool raise_descriptor_limit() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return false;
  limit.rlim_cur = limit.rlim_max;
  return setrlimit(RLIMIT_NOFILE, &limit) == 0;
}

}  // namespace tensord
