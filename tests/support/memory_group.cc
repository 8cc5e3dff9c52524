#include "tests/support/memory_group.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "store/base/fail.h"
#include "store/base/unique_id.h"
#include "store/os/machine.h"
#include "tests/support/process.h"

namespace tensord::test {
namespace {

void set(const std::filesystem::path& file, std::uint64_t value) {
  const std::string what = "cannot write " + file.native();
  const std::string text = std::to_string(value);
  write_all(Fd(open(file.c_str(), O_WRONLY | O_CLOEXEC), what).get(),
            std::as_bytes(std::span(text)), what);
}

}  // namespace

MemoryGroup::MemoryGroup(std::uint64_t limit) {
  const Cgroups own("/", "memory");
  is_unified_ = own.is_unified;
  folder_ = own.folders.at(0) / fmt::format("tensord-test-{:x}", unique_id());
  if (mkdir(folder_.c_str(), 0755) != 0) fail_system("cannot make " + folder_.native());
  try {
    set_limit(limit);
    const auto swap = folder_ / (is_unified_ ? "memory.swap.max" : "memory.swappiness");
    if (std::filesystem::exists(swap)) set(swap, 0);
  } catch (const Error&) {
    rmdir(folder_.c_str());
    throw;
  }
}

// A helper process may take a moment to notice that its daemon has gone.
MemoryGroup::~MemoryGroup() {
  eventually([&] { return rmdir(folder_.c_str()) == 0; }, std::chrono::seconds(5));
}

std::string MemoryGroup::obstacle() try {
  if (kIsSanitised) return "a sanitiser's own memory would count";
  const MemoryGroup trial(1 << 30);
  return Process([&] { trial.enter(); }).wait() == 0 ? "" : "no process may enter a new cgroup";
} catch (const std::exception& error) {
  return error.what();
}

void MemoryGroup::enter() const { set(folder_ / "cgroup.procs", getpid()); }

void MemoryGroup::set_limit(std::uint64_t bytes) const {
  set(folder_ / (is_unified_ ? "memory.max" : "memory.limit_in_bytes"), bytes);
}

std::uint64_t MemoryGroup::field(const char* file, const std::string& key) const {
  const std::string text = '\n' + read_file(folder_ / file);
  const std::size_t at = text.find('\n' + key);
  require(at != std::string::npos, fmt::format("{} has {}", file, key));
  return std::stoull(text.substr(at + 1 + key.size()));
}

std::uint64_t MemoryGroup::kills() const {
  return field(is_unified_ ? "memory.events" : "memory.oom_control", "oom_kill ");
}

std::uint64_t MemoryGroup::charged() const {
  return field(is_unified_ ? "memory.current" : "memory.usage_in_bytes", "") -
         field("memory.stat", "active_file ") - field("memory.stat", "inactive_file ");
}

}  // namespace tensord::test
