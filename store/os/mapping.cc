#include "store/os/mapping.h"

#include <linux/mempolicy.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <bitset>
#include <boost/interprocess/mapped_region.hpp>
#include <utility>

#include "store/base/fail.h"
#include "store/base/text.h"

namespace tensord {
namespace {

namespace bip = boost::interprocess;

// MADV_POPULATE_READ and _WRITE of Linux 5.14 and MADV_COLLAPSE of 6.1, which older headers lack.
constexpr int kPopulateRead = 22;
constexpr int kPopulateWrite = 23;
constexpr int kCollapse = 25;

/// Lets mapped_region map a descriptor that Boost did not open.
struct Mappable {
  int descriptor;

  bip::mapping_handle_t get_mapping_handle() const { return {descriptor, false}; }
};

bip::mode_t mode_of(Mapping::Access access) {
  // Older kernels refuse any shared mapping of a sealed memfd, even one that only reads.
  if (access == Mapping::Access::read) return bip::read_private;
  return access == Mapping::Access::write ? bip::read_write : bip::copy_on_write;
}

/// Anonymous pages for `size` bytes, starting `phase` bytes past a huge page's boundary.
std::byte* map_aligned(std::uint64_t size, std::uint64_t phase, int protection, int flags = 0) {
  size = round_up(size, page_size());
  void* area =
      mmap(nullptr, size + kHugePage, protection, MAP_PRIVATE | MAP_ANONYMOUS | flags, -1, 0);
  if (area == MAP_FAILED) fail_system("cannot map " + human_bytes(size));
  const std::uint64_t lead = (phase - reinterpret_cast<std::uintptr_t>(area)) % kHugePage;
  std::byte* start = static_cast<std::byte*>(area) + lead;
  if (lead > 0) munmap(area, lead);
  munmap(start + size, kHugePage - lead);
  return start;
}

std::shared_ptr<std::byte> map_private(std::uint64_t size, int flags) {
  std::byte* data = map_aligned(size, 0, PROT_READ | PROT_WRITE, flags);
  madvise(data, size, MADV_HUGEPAGE);
  return {data, [size](std::byte* start) { munmap(start, size); }};
}

}  // namespace

std::uint64_t page_size() { return bip::mapped_region::get_page_size(); }

struct Mapping::Region : bip::mapped_region {
  using bip::mapped_region::mapped_region;
};

Mapping::Mapping() = default;
Mapping::~Mapping() = default;

Mapping::Mapping(Mapping&& other) noexcept { *this = std::move(other); }

Mapping& Mapping::operator=(Mapping&& other) noexcept {
  region_ = std::move(other.region_);
  bytes_ = std::exchange(other.bytes_, {});
  return *this;
}

Mapping::Mapping(int descriptor, std::uint64_t offset, std::uint64_t size, Access access) {
  if (size == 0) return;
  const std::uint64_t start = round_down(offset, page_size());
  const std::uint64_t length = offset + size - start;
  std::byte* place = size < kHugePage ? nullptr : map_aligned(length, start, PROT_NONE);
  try {
    region_ = std::make_unique<Region>(Mappable{descriptor}, mode_of(access), start, length, place,
                                       MAP_NORESERVE | (place != nullptr ? MAP_FIXED : 0));
  } catch (const bip::interprocess_exception& error) {
    if (place != nullptr) munmap(place, length);
    fail_system("cannot map " + human_bytes(size), error.get_native_error());
  }
  bytes_ = {static_cast<std::byte*>(region_->get_address()) + (offset - start), size};
}

bool Mapping::advise(std::uint64_t begin, std::uint64_t end, int advice) const {
  end = std::min<std::uint64_t>(end, bytes_.size());
  if (begin >= end) return true;
  std::byte* first = &bytes_[begin];
  const std::uint64_t lead = reinterpret_cast<std::uintptr_t>(first) % page_size();
  return madvise(first - lead, end - begin + lead, advice) == 0;
}

void Mapping::populate(std::uint64_t begin, std::uint64_t end) const {
  if (advise(begin, end, kPopulateRead)) return;
  // The kernel is older, or has met an error that it will report again to a plain read.
  const volatile std::byte* data = bytes_.data();
  end = std::min<std::uint64_t>(end, bytes_.size());
  for (std::uint64_t at = begin; at < end; at = round_down(at + page_size(), page_size())) {
    [[maybe_unused]] const std::byte touched = data[at];
  }
}

bool Mapping::allocate(std::uint64_t offset) const {
  return advise(offset, offset + 1, kPopulateWrite);
}

bool Mapping::is_in_core(std::uint64_t offset) const {
  unsigned char flags = 0;
  return mincore(&bytes_[round_down(offset, page_size())], 1, &flags) == 0 && (flags & 1) != 0;
}

// Containers often forbid these calls. The pages then go to the node of the thread that writes
// them.
void Mapping::spread_over_nodes() const {
  std::bitset<1024> nodes;
  int policy = 0;
  if (syscall(SYS_get_mempolicy, nullptr, &nodes, nodes.size(), nullptr, MPOL_F_MEMS_ALLOWED) ==
          0 &&
      nodes.count() > 1 && syscall(SYS_get_mempolicy, &policy, nullptr, 0, nullptr, 0) == 0 &&
      policy == MPOL_DEFAULT) {
    syscall(SYS_mbind, bytes_.data(), bytes_.size(), MPOL_INTERLEAVE, &nodes, nodes.size(), 0);
  }
}

bool Mapping::collapse(std::uint64_t offset) const {
  return advise(offset, offset + kHugePage, kCollapse);
}

std::shared_ptr<std::byte> allocate_private(std::uint64_t size) {
  if (size < kHugePage) {
    constexpr std::align_val_t kAlignment{kTensorAlignment};
    return {static_cast<std::byte*>(operator new(size, kAlignment)),
            [](std::byte* data) { operator delete(data, kAlignment); }};
  }
  return map_private(size, 0);
}

std::shared_ptr<std::byte> reserve_private(std::uint64_t size) {
  std::shared_ptr<std::byte> data = map_private(size, MAP_NORESERVE);
  // A fork would else make a direct read that is under way land in the child's copy of a page.
  if (madvise(data.get(), size, MADV_DONTFORK) != 0) fail_system("cannot map " + human_bytes(size));
  return data;
}

}  // namespace tensord
