#include "store/cache/host_writer.h"

#include <sys/mman.h>

#include "store/base/fail.h"
#include "store/plan/pieces.h"

namespace tensord {
namespace {

void write_memory(const Fd& file, std::uint64_t offset, Bytes bytes) {
  try {
    write_all(file.get(), bytes, "cannot fill shared memory", offset);
  } catch (const Error& error) {
    throw Error(ErrorCode::out_of_memory, error.what());  // The kernel may speak of a full disk.
  }
}

}  // namespace

HostWriter::HostWriter(std::uint64_t size) : file_(make_memory_file("tensord", size)) {
  if (size < kHugePage) return;
  mapping_ = Mapping(file_.get(), 0, size, Mapping::Access::write);
  // A child forked now would keep a writable mapping, and the segment could never be sealed.
  if (!mapping_.advise(0, size, MADV_DONTFORK)) fail_system("cannot map shared memory");
  mapping_.advise(0, size, MADV_HUGEPAGE);
  mapping_.spread_over_nodes();
  has_huge_faults_ = fault_in_huge(0);
}

/// Whether a fault gives the whole huge page, as it does where shmem_enabled allows that.
bool HostWriter::fault_in_huge(std::uint64_t page) {
  return mapping_.allocate(page + kHugePage / 2) && mapping_.is_in_core(page + kHugePage / 4);
}

// Page faults, not arithmetic, are the cost of filling memory. MADV_COLLAPSE gives a huge page
// even where shmem_enabled is "never", provided that the range already has one small page.
bool HostWriter::make_huge(std::uint64_t page) {
  if (refused_ || page + kHugePage > mapping_.bytes().size()) return false;
  if (has_huge_faults_ && fault_in_huge(page)) {
    huge_bytes_ += kHugePage;
    return true;
  }
  // The page's middle belongs to this piece alone, and is yet to be written. The huge page goes to
  // the NUMA node of the small one, and consecutive small pages go to the nodes in turn.
  const std::byte zero{};
  const std::uint64_t turn = page / kHugePage * page_size() % (kHugePage / 4);
  write_memory(file_, page + kHugePage / 2 + turn, {&zero, 1});
  for (int tries = 0; tries < 3; ++tries) {
    if (mapping_.collapse(page)) {
      huge_bytes_ += kHugePage;
      return true;
    }
    if (errno != EAGAIN) {
      refused_ = true;
      break;
    }
  }
  return false;
}

void HostWriter::write(Parts piece, const Target::Fill& fill) {
  const std::uint64_t begin = piece[0].offset;
  const std::uint64_t end = end_offset(piece);
  // A piece may begin with a block that straddles into its first page from the one before.
  constexpr std::uint64_t kLongestBlock = 512;
  bool is_huge = false;
  for (std::uint64_t page = round_down(begin + kLongestBlock, kHugePage); page < end;
       page += kHugePage) {
    is_huge |= make_huge(page);
  }
  if (is_huge) return fill(&mapping_.bytes()[begin]);
  // Small pages come twice as fast through write as through faults.
  const auto buffer = std::make_unique_for_overwrite<std::byte[]>(end - begin);
  fill_buffer(piece, fill, buffer.get());
  write_memory(file_, begin, {buffer.get(), end - begin});
}

Backing HostWriter::finish(Depot* depot, Description description) {
  mapping_ = {};
  description.huge_bytes = huge_bytes_;
  depot != nullptr ? label_and_seal(file_, to_label(description)) : seal(file_);
  return {.file = deposit(depot, std::move(file_)), .huge_bytes = huge_bytes_};
}

}  // namespace tensord
