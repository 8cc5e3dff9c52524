#include "client/mapper.h"

#include <unistd.h>

#include <utility>

#include "store/base/fail.h"
#include "store/os/mapping.h"

namespace tensord {
namespace {

constexpr std::uint64_t kCopiedBytes = 64 << 10;
/// A quarter of the mappings that Linux allows a process by default. Past it, repeats share one.
constexpr long kMaxLoneViews = 16'384;

std::shared_ptr<std::byte> copy(const Fd& file, std::uint64_t offset, std::uint64_t size) {
  std::shared_ptr<std::byte> data = allocate_private(size);
  if (TEMP_FAILURE_RETRY(pread(file.get(), data.get(), size, static_cast<off_t>(offset))) !=
      static_cast<ssize_t>(size)) {
    fail_system("cannot read the tensor", EIO);
  }
  return data;
}

}  // namespace

struct Mapper::View : std::enable_shared_from_this<View> {
  ~View() {
    mapping = {};
    if (on_release) on_release();
  }

  /// Marks [begin, end) as handed out, unless some of it already is.
  bool claim(std::uint64_t begin, std::uint64_t end) {
    const auto next = claimed.lower_bound(end);
    if (next != claimed.begin()) {
      std::uint64_t& previous_end = std::prev(next)->second;
      if (previous_end > begin) return false;
      // Claiming the padding too keeps a batch one range. At worst it costs another mapping.
      if (begin - previous_end < kTensorAlignment) {
        previous_end = end;
        return true;
      }
    }
    claimed.emplace_hint(next, begin, end);
    return true;
  }

  /// The bytes at `offset`, unless somebody may have written to them.
  std::shared_ptr<std::byte> take(std::uint64_t offset, std::uint64_t size) {
    if (offset > mapping.bytes().size() || size > mapping.bytes().size() - offset) {
      fail(ErrorCode::internal, "the daemon placed a tensor outside its segment");
    }
    if (!read_only && !claim(offset, offset + size)) return nullptr;
    return {shared_from_this(), &mapping.bytes()[offset]};
  }

  Mapping mapping;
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
  view->read_only = read_only;
  view->on_release = on_release_;
  return view;
}

std::shared_ptr<std::byte> Mapper::map(const Segment& segment, std::uint64_t offset,
                                       std::uint64_t size, Wish wish) {
  const std::lock_guard lock(mutex_);
  if (const auto view = newest(segment.id, wish.read_only)) {
    if (auto data = view->take(offset, size)) return data;
    if (wish.is_alone && size <= kCopiedBytes) return copy(segment.file, offset, size);
    if (wish.is_alone && lone_views_.use_count() <= kMaxLoneViews) {
      const auto lone = make_view(segment.file, offset, size, wish.read_only);
      lone->counted_in = lone_views_;
      return lone->take(0, size);
    }
  }
  const auto view = make_view(segment.file, 0, segment.size, wish.read_only);
  views_[{segment.id, wish.read_only}] = view;
  views_.prune();
  return view->take(offset, size);
}

}  // namespace tensord
