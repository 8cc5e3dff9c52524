#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>

#include "store/base/weak_map.h"
#include "store/os/fd.h"

namespace tensord {

/// Maps segments into this process, as few times as keeps every tensor pristine.
///
/// Tensors share their segment's mapping, because a process can have only so many. But no byte of
/// a writable mapping is handed out twice, since its first owner may have written to it. A second
/// get of those bytes gets a fresh mapping: of the segment for a batch, else of the tensor alone.
/// Thread-safe.
class Mapper {
 public:
  struct Segment {
    const Fd& file;
    std::uint64_t id;
    std::uint64_t size;
  };

  struct Wish {
    bool read_only = false;
    /// Nothing else is wanted of the segment, so a small repeat is cheaper to copy than to map.
    bool is_alone = false;
  };

  /// `on_release`, if set, runs after each unmapping.
  explicit Mapper(std::function<void()> on_release) : on_release_(std::move(on_release)) {}

  std::shared_ptr<std::byte> map(const Segment& segment, std::uint64_t offset, std::uint64_t size,
                                 Wish wish);

 private:
  struct View;

  std::shared_ptr<View> newest(std::uint64_t segment, bool read_only) const;
  std::shared_ptr<View> make_view(const Fd& file, std::uint64_t offset, std::uint64_t size,
                                  bool read_only) const;

  const std::function<void()> on_release_;
  /// Each mapping of a single tensor keeps a copy, so its use count counts them.
  const std::shared_ptr<const void> lone_views_ = std::make_shared<char>();
  std::mutex mutex_;
  /// The newest mapping of each segment, by its id and whether it is read-only.
  WeakMap<std::map<std::pair<std::uint64_t, bool>, std::weak_ptr<View>>> views_;
};

}  // namespace tensord
