#include "store/source/supply.h"

#include <algorithm>

#include "store/plan/fill.h"

namespace tensord {
namespace {

/// Unmapping interrupts every core that the process runs on, so it is done for this much at once.
constexpr std::uint64_t kUnmapBytes = 16 << 20;

}  // namespace

bool Supply::Piece::has_arrived(std::chrono::milliseconds patience) const {
  const Pages* checked = nullptr;
  return std::ranges::all_of(sources, [&](const Source& source) {
    const Pages* pages = source.pages.get();
    return std::exchange(checked, pages) == pages || pages == nullptr || !pages->pin ||
           pages->pin->has_arrived(patience);
  });
}

Supply::Supply(Files files, Staging& staging, bool uses_mapping)
    : files_(files), staging_(staging), uses_mapping_(uses_mapping) {}

Supply::~Supply() { unmap_retired(); }

bool Supply::wants_more() {
  if (staged_bytes_ < burst_end_ || !has_staged()) return true;
  const std::uint64_t read = staging_.read_bytes();
  const std::uint64_t pinned = staged_bytes_ - retired_bytes_;
  // The lead grows only as the decoding gets on, so a caller that stalls at once holds little.
  const std::uint64_t lead =
      std::min(staging_.lead(*files_[staged_file_]), 2 * read + retired_bytes_);
  // The pages of the last piece stay pinned until the next is prepared.
  if (pinned + read > lead + kHugePage || !staging_.make_room(read)) return false;
  burst_end_ = staged_bytes_ + read;
  return true;
}

// To look is a system call, and in another user's file it starts a small read. So after each look
// that finds a range cold, twice as much as before is presumed to be.
bool Supply::is_cold(const FileRange& range) {
  constexpr std::uint64_t kMostPresumed = 256 << 20;
  const MappedFile& file = *files_[range.file];
  if (presumed_cold_.contains(range) || staging_.has(file, range.extent.begin)) return true;
  if (file.seems_resident({range.extent.begin, std::min(range.extent.end, file.bytes().size())})) {
    presumed_cold_ = {};
    return false;
  }
  const std::uint64_t span =
      std::clamp(2 * presumed_cold_.extent.size(), staging_.read_bytes(), kMostPresumed);
  presumed_cold_ = {range.file, {range.extent.begin, range.extent.begin + span}};
  return true;
}

std::shared_ptr<const Supply::Pages> Supply::pages_for(const InputRange& input) {
  const Extent& extent = input.range.extent;
  if (uses_mapping_ || input.is_sparse || extent.size() == 0) return nullptr;
  Pages pages{
      {input.range.file, {round_down(extent.begin, kHugePage), round_up(extent.end, kHugePage)}}};
  if (last_ && last_->range.contains(pages.range)) return last_;

  const auto& [file, wanted] = pages.range;
  const bool was_staged = has_staged() && staging_.has(*files_[file], wanted.begin);
  if (wanted.size() <= staging_.limit() / 2 && is_cold(pages.range)) {
    if (!has_staged() && staging_.make_room(staging_.read_bytes())) {
      burst_end_ = staging_.read_bytes();
    }
    pages.pin = staging_.pin(files_[file], wanted);
  }
  if (pages.pin) {
    const bool shares_a_page =
        last_ && last_->pin && last_->range.contains({file, {wanted.begin, wanted.begin + 1}});
    // A segment's small tensors are read after its large ones, among whose pages they lie.
    const bool is_behind = was_staged && file == staged_file_ && wanted.end <= staged_end_;
    if (!is_behind) {
      pages.new_bytes = wanted.end - (shares_a_page ? last_->range.extent.end : wanted.begin);
      staged_end_ = wanted.end;
    }
    staged_bytes_ += pages.new_bytes;
    staged_file_ = file;
  }
  release(std::exchange(last_, std::make_shared<const Pages>(std::move(pages))));
  return last_;
}

Supply::Piece Supply::prepare(std::vector<Part> parts) {
  Piece piece{std::move(parts)};
  piece.sources.reserve(piece.parts.size());
  for (std::size_t i = 0; i < piece.parts.size(); ++i) {
    const auto earlier = std::ssize(piece.sources);
    const auto add = [&](const InputRange& input) {
      piece.sources.push_back({i, input.entry, input.range, pages_for(input)});
    };
    for_each_input(piece.parts[i], std::cref(add));
    std::ranges::sort(piece.sources.begin() + earlier, piece.sources.end(), {}, &Source::entry);
  }
  return piece;
}

void Supply::start() {
  if (has_staged()) staging_.start();
}

void Supply::finish(std::span<const FileRange> ahead) {
  release(std::exchange(last_, nullptr));
  for (const auto& [file, extent] : ahead) {
    if (!staging_.make_room(extent.size())) break;
    if (auto pin = staging_.pin(files_[file], extent)) staging_.linger(std::move(pin));
  }
}

void Supply::fill(const Piece& piece, std::byte* out) const {
  auto first = piece.sources.begin();
  auto last = first;
  const FileOf file_of = [&](const Entry& entry) {
    const auto begin = std::ranges::lower_bound(first, last, &entry, {}, &Source::entry);
    const auto end = std::ranges::upper_bound(begin, last, &entry, {}, &Source::entry);
    const auto is_staged = [](const Source& source) { return source.pages && source.pages->pin; };
    return begin != end && std::all_of(begin, end, is_staged) ? begin->pages->pin->bytes()
                                                              : files_[entry.file]->bytes();
  };
  for (std::size_t i = 0; i < piece.parts.size(); ++i, first = last) {
    const Part& part = piece.parts[i];
    while (last != piece.sources.end() && last->part == i) ++last;
    tensord::fill(part, file_of, out + (part.offset - piece.parts[0].offset));
    for (const std::uint32_t file : part.plan->files()) {
      if (files_[file]->has_faulted()) files_[file]->fail_reading();
    }
  }
}

void Supply::retire(Piece piece) {
  for (Source& source : piece.sources) {
    source.pages ? release(std::exchange(source.pages, nullptr)) : unmap_later(source.range);
  }
}

void Supply::release(const std::shared_ptr<const Pages>& pages) {
  if (pages.use_count() != 1) return;
  retired_bytes_ += pages->new_bytes;
  pages->pin ? staging_.linger(pages->pin) : unmap_later(pages->range);
}

void Supply::unmap_later(const FileRange& range) {
  append_joined(retired_mapped_, range);
  retired_mapped_bytes_ += range.extent.size();
  if (retired_mapped_bytes_ >= kUnmapBytes) unmap_retired();
}

void Supply::unmap_retired() {
  for (const auto& [file, extent] : retired_mapped_) files_[file]->unmap(extent);
  retired_mapped_.clear();
  retired_mapped_bytes_ = 0;
}

}  // namespace tensord
