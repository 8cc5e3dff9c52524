// Ranges of bytes in files.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace tensord {

struct Extent {
  std::uint64_t begin = 0;
  std::uint64_t end = 0;

  std::uint64_t size() const { return end - begin; }
};

/// A range of one of a checkpoint's files.
struct FileRange {
  std::uint32_t file = 0;
  Extent extent;

  bool contains(const FileRange& other) const {
    return file == other.file && extent.begin <= other.extent.begin &&
           other.extent.end <= extent.end;
  }
};

/// Appends `next` unless it is empty, as part of the last range if it starts in or soon after that.
inline void append_joined(std::vector<FileRange>& ranges, const FileRange& next) {
  constexpr std::uint64_t kSoon = 256 << 10;
  if (next.extent.size() == 0) return;
  FileRange* last = ranges.empty() ? nullptr : &ranges.back();
  if (last != nullptr && last->file == next.file && next.extent.begin >= last->extent.begin &&
      next.extent.begin <= last->extent.end + kSoon) {
    last->extent.end = std::max(last->extent.end, next.extent.end);
  } else {
    ranges.push_back(next);
  }
}

}  // namespace tensord
