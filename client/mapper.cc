#include "client/mapper.h"

#include <optional>
#include <utility>

#include "client/shared_range.h"
#include "store/base/fail.h"
#include "store/os/mapping.h"

namespace tensord {
namespace {

constexpr std::uint64_t kCopiedBytes = 64 << 10;
/// The most mappings of single tensors: a quarter of the mappings that Linux allows a process by
/// default. Past it, a repeated get maps its whole segment, which later repeats can share.
constexpr long kMaxLoneViews = 16'384;

std::shared_ptr<std::byte> copy(const Fd& file, std::uint64_t offset, std::uint64_t size) {
  std::shared_ptr<std::byte> data = allocate_private(size);
  read_all(file.get(), {data.get(), size}, "cannot read the tensor", offset);
  return data;
}

}  // namespace

/// One mapping, with the ranges of it that have been handed out. Its tensors keep it alive.
struct Mapper::View : std::enable_shared_from_this<View> {
  ~View() {
    range.reset();
    mapping = {};
    if (on_release) on_release();
  }

  /// Marks [begin, end) as handed out, unless some of it already is.
  bool claim(std::uint64_t begin, std::uint64_t end) {
    const auto next = claimed.lower_bound(end);
    if (next != claimed.begin()) {
      std::uint64_t& previous_end = std::prev(next)->second;
      if (previous_end > begin) return false;
      // Claim the padding between two tensors too, so that a batch is recorded as one range.
      if (begin - previous_end < kTensorAlignment) {
        previous_end = end;
        return true;
      }
    }
    claimed.emplace_hint(next, begin, end);
    return true;
  }

  /// The bytes at `offset`, or null if they were handed out before and so may have been written to.
  std::shared_ptr<std::byte> take(std::uint64_t offset, std::uint64_t size) {
    if (offset > mapping.bytes().size() || size > mapping.bytes().size() - offset) {
      fail(ErrorCode::internal, "the daemon placed a tensor outside its segment");
    }
    if (!read_only && !claim(offset, offset + size)) return nullptr;
    return {shared_from_this(), &mapping.bytes()[offset]};
  }

  Mapping mapping;
  std::optional<SharedRange> range;
  bool read_only = false;
  std::function<void()> on_release;
  std::shared_ptr<const void> counted_in;
  std::map<std::uint64_t, std::uint64_t> claimed;  ///< From begin to end.
};

std::shared_ptr<Mapper::View> Mapper::newest(std::uint64_t segment, bool read_only) const {
  const auto found = views_.find({segment, read_only});
  return found == views_.end() ? nullptr : found->second.lock();
}

std::shared_ptr<Mapper::View> Mapper::make_view(const Fd& file, std::uint64_t offset,
                                                std::uint64_t size, bool read_only) const {
  auto view = std::make_shared<View>();
  view->mapping = Mapping(file.get(), offset, size,
                          read_only ? Mapping::Access::read : Mapping::Access::copy_on_write);
  view->range.emplace(view->mapping.bytes());
  view->read_only = read_only;
  view->on_release = on_release_;
  return view;
}

std::shared_ptr<std::byte> Mapper::map(const Segment& segment, std::uint64_t offset,
                                       std::uint64_t size, Options options) {
  const std::lock_guard lock(mutex_);
  if (const auto view = newest(segment.id, options.read_only)) {
    if (auto data = view->take(offset, size)) return data;
    if (options.is_alone && size <= kCopiedBytes) return copy(segment.file, offset, size);
    if (options.is_alone && lone_views_.use_count() <= kMaxLoneViews) {
      const auto lone = make_view(segment.file, offset, size, options.read_only);
      lone->counted_in = lone_views_;
      return lone->take(0, size);
    }
  }
  const auto view = make_view(segment.file, 0, segment.size, options.read_only);
  views_[{segment.id, options.read_only}] = view;
  views_.prune();
  return view->take(offset, size);
}

}  // namespace tensord
