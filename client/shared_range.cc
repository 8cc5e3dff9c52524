#include "client/shared_range.h"

#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <vector>

#include "store/base/fail.h"
#include "store/os/fd.h"
#include "store/os/mapping.h"
#include "tensord/tensor.h"

namespace tensord {
namespace {

struct Ranges {
  std::mutex mutex;
  std::map<std::uintptr_t, std::uintptr_t> ends;  ///< By their beginnings.
};

/// Never destroyed, because tensors can outlive static objects.
Ranges& ranges() {
  static Ranges* const all = [] {
    const auto unlock = [] { ranges().mutex.unlock(); };
    pthread_atfork([] { ranges().mutex.lock(); }, unlock, unlock);
    return new Ranges;
  }();
  return *all;
}

bool is_mapped(std::uintptr_t begin, std::uintptr_t end) {
  const std::lock_guard lock(ranges().mutex);
  const auto after = ranges().ends.upper_bound(begin);
  return after != ranges().ends.begin() && end <= std::prev(after)->second;
}

/// Of an entry of /proc/self/pagemap: the page is in memory or in swap, and belongs to no file.
bool is_copied(std::uint64_t entry) {
  constexpr std::uint64_t kPresentOrSwapped = 3ULL << 62;
  constexpr std::uint64_t kOfFile = 1ULL << 61;
  return (entry & kPresentOrSwapped) != 0 && (entry & kOfFile) == 0;
}

}  // namespace

SharedRange::SharedRange(Bytes mapped) : begin_(reinterpret_cast<std::uintptr_t>(mapped.data())) {
  const std::lock_guard lock(ranges().mutex);
  ranges().ends[begin_] = begin_ + mapped.size();
}

SharedRange::~SharedRange() {
  const std::lock_guard lock(ranges().mutex);
  ranges().ends.erase(begin_);
}

std::uint64_t shared_bytes(Bytes bytes) {
  const auto begin = reinterpret_cast<std::uintptr_t>(bytes.data());
  const std::uintptr_t end = begin + bytes.size();
  if (bytes.empty() || !is_mapped(begin, end)) return 0;
  const Fd pagemap(open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC));
  // The kernel hides it from a process that has changed its user.
  if (!pagemap && errno == EACCES) return bytes.size();
  const std::uint64_t page = page_size();
  std::vector<std::uint64_t> entries((end - 1) / page - begin / page + 1);
  const std::size_t size = std::span(entries).size_bytes();
  const auto offset = static_cast<off_t>(begin / page * sizeof(entries[0]));
  if (!pagemap ||
      pread(pagemap.get(), entries.data(), size, offset) != static_cast<ssize_t>(size)) {
    fail_system("cannot read /proc/self/pagemap");
  }
  std::uint64_t shared = 0;
  std::uintptr_t at = round_down(begin, page);
  for (const std::uint64_t entry : entries) {
    if (!is_copied(entry)) shared += std::min(at + page, end) - std::max(at, begin);
    at += page;
  }
  return shared;
}

}  // namespace tensord
