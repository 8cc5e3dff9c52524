#include "store/os/holds.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <limits>
#include <optional>
#include <thread>

#include "store/base/fail.h"

namespace tensord {
namespace {

constexpr int kSeals = F_SEAL_WRITE | F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL;
constexpr HolderId kEnd = std::numeric_limits<HolderId>::max();

struct flock lock_on(short type, HolderId first, HolderId last) {
  struct flock lock {};
  lock.l_type = type;
  lock.l_whence = SEEK_SET;
  lock.l_start = first;
  lock.l_len = last - first;
  return lock;
}

/// Some lock that touches [first, last).
std::optional<struct flock> find_lock(const Fd& file, HolderId first, HolderId last) {
  struct flock lock = lock_on(F_WRLCK, first, last);
  if (fcntl(file.get(), F_OFD_GETLK, &lock) != 0) fail_system("cannot test a segment's locks");
  return lock.l_type == F_UNLCK ? std::nullopt : std::optional(lock);
}

}  // namespace

Fd lend(const Fd& file, HolderId holder) {
  Fd lent = file.reopen();
  struct flock lock = lock_on(F_RDLCK, holder, holder + 1);
  if (fcntl(lent.get(), F_OFD_SETLK, &lock) != 0) fail_system("cannot hold a segment");
  return lent;
}

bool is_held(const Fd& file) { return find_lock(file, 0, kEnd).has_value(); }

std::vector<HolderId> holders(const Fd& file) {
  std::vector<HolderId> found;
  std::vector<std::pair<HolderId, HolderId>> unsearched{{0, kEnd}};
  while (!unsearched.empty()) {
    const auto [first, last] = unsearched.back();
    unsearched.pop_back();
    const auto lock = first < last ? find_lock(file, first, last) : std::nullopt;
    if (!lock) continue;
    found.push_back(lock->l_start);
    unsearched.emplace_back(first, lock->l_start);
    if (lock->l_len > 0 && lock->l_len < kEnd - lock->l_start) {
      unsearched.emplace_back(lock->l_start + lock->l_len, last);
    }
  }
  return found;
}

std::string largest_holders(const std::map<HolderId, std::uint64_t>& shares,
                            const DescribeHolder& describe, std::string (*show)(std::uint64_t)) {
  constexpr std::size_t kNamed = 5;
  std::vector<std::pair<HolderId, std::uint64_t>> largest(shares.begin(), shares.end());
  std::ranges::stable_sort(largest, std::greater(), [](const auto& share) { return share.second; });
  std::string text;
  for (std::size_t i = 0; i < std::min(largest.size(), kNamed); ++i) {
    text += fmt::format("{}{}: {}", i == 0 ? "" : ", ", describe(largest[i].first),
                        show(largest[i].second));
  }
  if (largest.size() > kNamed) text += fmt::format(", and {} more", largest.size() - kNamed);
  return text;
}

Fd make_memory_file(const char* name, std::uint64_t size) {
  Fd file(memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING), "cannot create shared memory");
  if (ftruncate(file.get(), static_cast<off_t>(size)) != 0)
    fail_system("cannot size shared memory");
  return file;
}

void seal(const Fd& file) {
  // The kernel gives up if a page is pinned for long, as compaction can make it.
  for (int tries = 0; fcntl(file.get(), F_ADD_SEALS, kSeals) != 0; ++tries) {
    if (errno != EBUSY || tries == 20) fail_system("cannot seal shared memory");
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
}

std::optional<std::uint64_t> sealed_size(const Fd& file) {
  const int seals = fcntl(file.get(), F_GET_SEALS);
  struct stat status {};
  const bool is_sealed =
      seals >= 0 && (seals & kSeals) == kSeals && fstat(file.get(), &status) == 0;
  return is_sealed ? std::optional(status.st_size) : std::nullopt;
}

bool is_sealed_and_whole(const Fd& file, std::uint64_t size) {
  return sealed_size(file) == size && std::cmp_equal(lseek(file.get(), 0, SEEK_HOLE), size);
}

}  // namespace tensord
