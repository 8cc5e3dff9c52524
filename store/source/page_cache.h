// Reading into the page cache, for what cannot be staged: files that workers map themselves, and
// compressed data, which decoders read through a descriptor.
#pragma once

#include <thread>
#include <vector>

#include "store/base/extent.h"
#include "store/base/wait.h"
#include "store/source/mapped_file.h"

namespace tensord {

/// The parts of `ranges` that are not in the page cache, by a sample of every few MiB.
std::vector<FileRange> cold_parts(Files files, std::span<const FileRange> ranges);

/// Reads `ranges` in, in order, and waits for them. It starts the reading of `ahead` too. It stops
/// early rather than push other pages out of memory. A read that fails marks its file as
/// unreadable.
void bring_in(Files files, std::span<const FileRange> ranges, std::span<const FileRange> ahead,
              const Poll& poll);

/// Reads whole files in, in the background, and drops again what was not there before.
class BorrowedPages {
 public:
  BorrowedPages(Files files, const std::vector<std::uint32_t>& numbers);
  ~BorrowedPages();

 private:
  const Files files_;
  std::vector<FileRange> cold_;
  std::jthread reader_;
};

}  // namespace tensord
