#pragma once

#include <memory>
#include <vector>

#include "store/plan/inputs.h"
#include "store/source/page_cache.h"
#include "store/source/staging.h"

namespace tensord {

/// Finds the stored bytes for the pieces of one read: in the file's mapping if they are cached, and
/// else in staging, where it has them read ahead of the decoding. For one thread.
class Supply {
 public:
  /// Whole huge pages of one file. Consecutive pieces that lie within them share them.
  struct Pages {
    FileRange range;
    /// Null if they are to be read through the mapping.
    std::shared_ptr<Staging::Pin> pin{};
    /// What they add to the lead.
    std::uint64_t new_bytes = 0;
  };

  /// Where the bytes of one input are.
  struct Source {
    /// The place of its part in the piece.
    std::size_t part;
    const Entry* entry;
    FileRange range;
    /// Null if the elements are scattered or compressed.
    std::shared_ptr<const Pages> pages;
  };

  struct Piece {
    std::vector<Part> parts;
    /// Sorted by part, and then by entry.
    std::vector<Source> sources{};

    /// Waits up to `patience` for each. Throws if they cannot be read.
    bool has_arrived(std::chrono::milliseconds patience = {}) const;
  };

  /// With `uses_mapping`, nothing is staged.
  Supply(Files files, Staging& staging, bool uses_mapping);
  ~Supply();

  /// Whether another piece should be prepared now. It lets staged pieces come in bursts, which
  /// make large reads.
  bool wants_more();

  Piece prepare(std::vector<Part> parts);

  /// Says that there are no more pieces. `ahead` is then staged for a later read.
  void finish(std::span<const FileRange> ahead);

  /// Begins to read what has been staged.
  void start();

  /// Writes the piece's elements. Any thread may call it, once the piece has arrived.
  void fill(const Piece& piece, std::byte* out) const;

  /// Lets go of the sources of a piece that has been written.
  void retire(Piece piece);

  bool has_staged() const { return staged_bytes_ > 0; }

 private:
  std::shared_ptr<const Pages> pages_for(const InputRange& input);
  bool is_cold(const FileRange& range);
  void release(const std::shared_ptr<const Pages>& pages);
  void unmap_later(const FileRange& range);
  void unmap_retired();

  const Files files_;
  Staging& staging_;
  const bool uses_mapping_;
  std::shared_ptr<const Pages> last_;
  /// A range that is taken to be cold without a look.
  FileRange presumed_cold_;
  /// Of staging: all that was pinned, what has been let go, and where the burst ends.
  std::uint64_t staged_bytes_ = 0;
  std::uint64_t retired_bytes_ = 0;
  std::uint64_t burst_end_ = 0;
  /// Where the last new pages end.
  std::uint32_t staged_file_ = 0;
  std::uint64_t staged_end_ = 0;
  /// What is still in this process's page tables, but no longer needed.
  std::vector<FileRange> retired_mapped_;
  std::uint64_t retired_mapped_bytes_ = 0;
};

}  // namespace tensord
