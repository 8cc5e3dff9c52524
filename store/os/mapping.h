#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "store/base/bytes.h"

namespace tensord {

inline constexpr std::uint64_t kHugePage = 2 << 20;

/// Every tensor in a segment starts at a multiple of this.
inline constexpr std::uint64_t kTensorAlignment = 64;

std::uint64_t page_size();

/// A range of a file in memory, placed so that the kernel can map huge pages in it.
/// It keeps the file's open description, and so its locks, after the descriptor is closed.
class Mapping {
 public:
  enum class Access { read, copy_on_write, write };

  Mapping();
  Mapping(int descriptor, std::uint64_t offset, std::uint64_t size, Access access);
  Mapping(Mapping&&) noexcept;
  Mapping& operator=(Mapping&&) noexcept;
  ~Mapping();

  std::span<std::byte> bytes() const { return bytes_; }

  /// madvise on the pages that touch [begin, end). Returns whether the kernel took the advice.
  bool advise(std::uint64_t begin, std::uint64_t end, int advice) const;

  /// Reads in and maps the pages that touch [begin, end). A page that cannot be read raises SIGBUS.
  void populate(std::uint64_t begin, std::uint64_t end) const;

  /// Has the kernel provide the page at `offset` for writing. False if it cannot, or is too old to.
  bool allocate(std::uint64_t offset) const;

  /// Whether the page at `offset` is in memory. Of a file that this user may not write, the kernel
  /// always says that it is.
  bool is_in_core(std::uint64_t offset) const;

  /// Has new pages go to all NUMA nodes in turn, unless the process was given a policy of its own.
  void spread_over_nodes() const;

  /// Asks for the huge page that starts at `offset`. If it fails, errno says why.
  bool collapse(std::uint64_t offset) const;

 private:
  struct Region;

  std::unique_ptr<Region> region_;
  std::span<std::byte> bytes_;
};

/// Addresses for `size` bytes of private zeros, from a huge page's boundary. They take memory, in
/// huge pages, only as they are written, and a forked child does not inherit them.
std::shared_ptr<std::byte> reserve_private(std::uint64_t size);

/// Private memory that starts at a multiple of kTensorAlignment, in huge pages if it is large.
/// Its contents are unspecified.
std::shared_ptr<std::byte> allocate_private(std::uint64_t size);

}  // namespace tensord
