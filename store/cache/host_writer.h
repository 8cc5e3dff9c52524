#pragma once

#include <atomic>

#include "store/cache/segment_writer.h"

namespace tensord {

/// Writes a memory file, which it then seals.
class HostWriter final : public SegmentWriter {
 public:
  explicit HostWriter(std::uint64_t size);

  void write(Parts piece, const Target::Fill& fill) override;
  bool needs_buffer(std::uint64_t /*bytes*/) const override {
    return mapping_.bytes().empty() || refused_;
  }
  Backing finish(Depot* depot, Description description) override;

 private:
  bool fault_in_huge(std::uint64_t page);
  bool make_huge(std::uint64_t page);

  Fd file_;
  Mapping mapping_;
  bool has_huge_faults_ = false;
  std::atomic<std::uint64_t> huge_bytes_ = 0;
  /// Set when the kernel will give no huge pages, so that asking again is wasted.
  std::atomic<bool> refused_ = false;
};

}  // namespace tensord
