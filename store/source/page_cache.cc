#include "store/source/page_cache.h"

#include "store/base/fail.h"
#include "store/os/ledger.h"

namespace tensord {
namespace {

constexpr std::uint64_t kStep = 4 * kHugePage;
/// How much is asked for beyond what is being waited for.
constexpr std::uint64_t kLead = 32 << 20;

std::vector<FileRange> in_steps(std::span<const FileRange> ranges) {
  std::vector<FileRange> steps;
  for (const auto& [file, extent] : ranges) {
    for (std::uint64_t at = extent.begin; at < extent.end; at = steps.back().extent.end) {
      steps.push_back({file, {at, std::min(round_down(at + kStep, kStep), extent.end)}});
    }
  }
  return steps;
}

/// Where a fault reads a whole huge page, faults are the best way to read: the pages are then
/// several times faster to map, for every worker. Elsewhere they get only the mount's small
/// read-ahead.
bool has_huge_faults(const MappedFile& file, Extent cold) {
  const std::uint64_t page = round_down(cold.end - 1, kHugePage);
  if (page < cold.begin) return false;
  file.mapping().populate(page, page + 1);
  return file.is_resident(std::min(page + kHugePage, file.bytes().size()) - 1);
}

}  // namespace

std::vector<FileRange> cold_parts(Files files, std::span<const FileRange> ranges) {
  std::vector<FileRange> cold;
  for (const FileRange& step : in_steps(ranges)) {
    if (!files[step.file]->seems_resident(step.extent)) append_joined(cold, step);
  }
  return cold;
}

void bring_in(Files files, std::span<const FileRange> ranges, std::span<const FileRange> ahead,
              const Poll& poll) {
  std::vector<FileRange> steps = in_steps(ranges);
  const std::size_t awaited = steps.size();
  std::ranges::copy(in_steps(ahead), std::back_inserter(steps));
  if (steps.empty()) return;

  auto room = static_cast<std::int64_t>(ledger().room(Expense::segments));
  const bool needs_hints = !has_huge_faults(*files[steps[0].file], steps[0].extent);
  std::size_t hinted = 0;
  std::uint64_t lead = 0;
  const Reservation for_own(Expense::buffers, descriptors_amount(1));
  std::pair<std::uint32_t, Fd> own;
  const auto hint = [&](const FileRange& step) {
    // On a descriptor that has had faults, FUSE takes a hint for read-ahead, and drops it when
    // busy.
    if (needs_hints && (!own.second || own.first != step.file)) {
      own = {step.file, files[step.file]->descriptor().reopen()};
    }
    if (needs_hints) MappedFile::start_reading(own.second, step.extent);
    lead += step.extent.size();
  };
  for (const auto& [number, extent] : std::span(steps).first(awaited)) {
    poll();
    if ((room -= static_cast<std::int64_t>(extent.size())) < 0) return;
    while (hinted < steps.size() && lead < kLead) hint(steps[hinted++]);
    files[number]->mapping().populate(extent.begin, extent.end);
    files[number]->unmap(extent);
    lead -= extent.size();
  }
  while (hinted < steps.size()) hint(steps[hinted++]);
}

BorrowedPages::BorrowedPages(Files files, const std::vector<std::uint32_t>& numbers)
    : files_(files) {
  std::vector<FileRange> whole;
  whole.reserve(numbers.size());
  for (const std::uint32_t file : numbers)
    whole.push_back({file, {0, files[file]->bytes().size()}});
  cold_ = cold_parts(files, whole);
  if (cold_.empty()) return;
  reader_ = std::jthread([this](const std::stop_token& stop) {
    try {
      bring_in(files_, cold_, {}, [&] {
        if (stop.stop_requested()) fail(ErrorCode::cancelled, "the decoding has ended");
      });
    } catch (const Error&) {
      // The decoder reads for itself what is not there.
    }
  });
}

BorrowedPages::~BorrowedPages() {
  reader_ = {};
  for (const auto& [file, extent] : cold_) files_[file]->drop(extent);
}

}  // namespace tensord
