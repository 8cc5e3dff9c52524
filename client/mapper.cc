#include "client/mapper.h"

#include <unistd.h>

#include "store/os/mapping.h"
#include "store/tensor/fail.h"

namespace tensord {
namespace {

constexpr std::uint64_t kCopiedBytes = 64 << 10;

std::shared_ptr<std::byte> copy(const Fd& file, std::uint64_t offset, std::uint64_t size) {
  std::shared_ptr<std::byte> data = allocate_private(size);
  if (TEMP_FAILURE_RETRY(pread(file.get(), data.get(), size, static_cast<off_t>(offset))) !=
      static_cast<ssize_t>(size)) {
    fail_system("cannot read the tensor", EIO);
  }
  return data;
}

}  // namespace

struct Mapper::View {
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

  Mapping mapping;
  std::function<void()> on_release;
  std::map<std::uint64_t, std::uint64_t> claimed;  ///< From begin to end.
};

std::shared_ptr<std::byte> Mapper::map(const Segment& segment, std::uint64_t offset,
                                       std::uint64_t size, Wish wish) {
  if (offset > segment.size || size > segment.size - offset) {
    fail(ErrorCode::internal, "the daemon placed a tensor outside its segment");
  }
  const std::lock_guard lock(mutex_);
  std::weak_ptr<View>& newest = views_[{segment.id, wish.read_only}];
  std::shared_ptr<View> view = newest.lock();
  if (view && !wish.read_only && !view->claim(offset, offset + size)) {
    if (wish.is_alone && size <= kCopiedBytes) return copy(segment.file, offset, size);
    view.reset();
  }
  if (!view) {
    view = std::make_shared<View>();
    view->mapping =
        Mapping(segment.file.get(), 0, segment.size,
                wish.read_only ? Mapping::Access::read : Mapping::Access::copy_on_write);
    view->on_release = on_release_;
    view->claim(offset, offset + size);
    newest = view;
    if (views_.size() > prune_at_) {
      std::erase_if(views_, [](const auto& item) { return item.second.expired(); });
      prune_at_ = 2 * views_.size();
    }
  }
  return {view, &view->mapping.bytes()[offset]};
}

}  // namespace tensord
