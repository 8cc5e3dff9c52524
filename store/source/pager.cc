#include "store/source/pager.h"

#include <sys/mman.h>

#include <algorithm>

#include "store/os/machine.h"

namespace tensord {
namespace {

/// The least that the kernel reads ahead.
constexpr std::uint64_t kSmallRead = 128 << 10;

}  // namespace

Pager::Pager(const MappedFile& file) : file_(file), kept_(file.bytes().size()) {
  // From here on, a fault reads and maps a huge page's worth.
  file.mapping().advise(0, file.bytes().size(), MADV_HUGEPAGE);
}

bool Pager::is_resident(Extent extent) const {
  return file_.is_resident((extent.begin + extent.end) / 2) && file_.is_resident(extent.end - 1);
}

// Reading the index starts the kernel's read-ahead in small pages, and it would keep to them for
// the whole file: a third slower to read, and several times slower to map ever after. A fault just
// beyond what it has read starts it over in huge pages.
void Pager::restart_read_ahead(Extent extent) {
  if (extent.end - extent.begin <= kSmallRead || has_restarted_.exchange(true) ||
      !file_.is_resident(extent.begin)) {
    return;
  }
  const std::uint64_t beyond = round_up(extent.begin + kHugePage / 2, kHugePage);
  file_.mapping().populate(beyond, beyond + 1);
}

void Pager::map(Extent extent, const Poll& poll) {
  constexpr std::uint64_t kStep = 4 * kHugePage;
  restart_read_ahead(extent);
  for (std::uint64_t at = extent.begin; at < extent.end; at += kStep) {
    poll();
    file_.mapping().populate(at, std::min(at + kStep, extent.end));
  }
}

void Pager::unmap(Extent extent) {
  std::uint64_t begin = round_down(extent.begin, kHugePage);
  std::uint64_t end = round_up(extent.end, kHugePage);
  // The next small read is likely to be in the same huge page, so the latest one stays.
  if (extent.end - extent.begin <= kSmallRead && end - begin == kHugePage) {
    const std::uint64_t earlier = kept_.exchange(begin);
    if (earlier == begin) return;
    begin = earlier;
    end = earlier + kHugePage;
  }
  file_.mapping().advise(begin, end, MADV_DONTNEED);
}

void Pager::read_in(Extent extent, std::optional<std::int64_t>& room, const Poll& poll) {
  constexpr std::uint64_t kStep = 8 * kHugePage;
  for (std::uint64_t at = extent.begin; at < extent.end; at += kStep) {
    const Extent step{at, std::min(at + kStep, extent.end)};
    if (is_resident(step)) continue;
    // Of a model larger than memory, reading more would only push out what was read.
    if (!room) room = MemoryGauge().read().spare();
    if ((*room -= static_cast<std::int64_t>(step.end - at)) < 0) return;
    map(step, poll);
    unmap(step);
  }
}

// A seek takes a hard disk as long as reading 1.5 MB, which is 2% of a block. Blocks begin only
// when there have been as many seeks as reading the whole file in blocks would take, so a worker
// that wants a few tensors, or a run of them, reads nothing more.
void Pager::read_around(Extent extent, const Poll& poll) {
  constexpr std::uint64_t kBlock = 64 << 20;
  constexpr std::uint64_t kFewSeeks = 4;
  constexpr std::uint64_t kNear = 2 * kHugePage;
  const std::uint64_t size = file_.bytes().size();
  const std::uint64_t head = head_.exchange(extent.end);
  const bool follows = extent.begin <= head + kNear && head <= extent.begin + kNear;
  if (follows || is_resident(extent) || ++seeks_ <= std::max(kFewSeeks, size / kBlock)) return;
  std::optional<std::int64_t> room;
  read_in({round_down(extent.begin, kBlock), std::min(round_up(extent.end, kBlock), size)}, room,
          poll);
}

}  // namespace tensord
