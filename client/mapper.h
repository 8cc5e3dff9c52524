#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>

#include "store/base/weak_map.h"
#include "store/os/fd.h"

namespace tensord {

/// Maps the daemon's segments into this process, and hands out the tensors in them. Thread-safe.
///
/// A process can have only a limited number of mappings, so the tensors of a segment normally share
/// one. But the owner of a tensor may write to it, so no byte of a writable mapping is handed out
/// twice. When a tensor is asked for again, it comes from a new mapping: of the whole segment for a
/// batch, and of that tensor alone for a single get.
class Mapper {
 public:
  struct Segment {
    const Fd& file;
    std::uint64_t id;
    std::uint64_t size;
  };

  struct Options {
    bool read_only = false;
    /// This is a single get. If it repeats an earlier one and is small, it is copied, which is
    /// cheaper than a new mapping.
    bool is_alone = false;
  };

  /// `on_release`, if set, runs after each unmapping.
  explicit Mapper(std::function<void()> on_release) : on_release_(std::move(on_release)) {}

  std::shared_ptr<std::byte> map(const Segment& segment, std::uint64_t offset, std::uint64_t size,
                                 Options options);

 private:
  struct View;

  std::shared_ptr<View> newest(std::uint64_t segment, bool read_only) const;
  std::shared_ptr<View> make_view(const Fd& file, std::uint64_t offset, std::uint64_t size,
                                  bool read_only) const;

  const std::function<void()> on_release_;
  /// Counts the mappings that cover a single tensor: each keeps a copy of this pointer, so its
  /// use_count() is their number plus one.
  const std::shared_ptr<const void> lone_views_ = std::make_shared<char>();
  std::mutex mutex_;
  /// The newest mapping of each segment, by its id and whether it is read-only.
  WeakMap<std::map<std::pair<std::uint64_t, bool>, std::weak_ptr<View>>> views_;
};

}  // namespace tensord
