// Reads boxes of a tensor from a ByteStream, each in one forward pass. For a transposed tensor that
// would be slow, because every row is spread over the whole stream. There one pass decodes a slab
// of many rows, which is kept on the shelf (shelf.h) for the reads that follow.
#include "store/format/byte_stream.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <optional>

#include "store/base/fail.h"
#include "store/base/text.h"
#include "store/format/gather.h"
#include "store/format/shelf.h"

namespace tensord {
namespace {

constexpr std::uint64_t kWindowBytes = 1 << 20;
constexpr std::int64_t kLeastSlabBytes = 4 << 20;
constexpr std::int64_t kMostSlabBytes = 128 << 20;

/// A larger slab only saves time, so it takes no more than half of the memory that is free.
std::int64_t affordable_slab_bytes() {
  return std::clamp<std::int64_t>(std::bit_floor(ledger().room(Expense::read_ahead) / 2),
                                  kLeastSlabBytes, kMostSlabBytes);
}

std::int64_t width_of(const Entry& entry) { return info(entry.dtype).block_bytes; }

/// Copies `layout`, whose strides descend, to `out`, and returns the end of what it wrote.
std::byte* collect(const ByteStream& stream, const Entry& entry, Layout layout, std::byte* out) {
  const std::uint64_t start = entry.offset + layout.start * width_of(entry);
  const std::uint64_t span = (layout.end() - layout.start) * width_of(entry);
  std::uint64_t bytes = width_of(entry);
  for (const Layout::Loop& loop : layout.loops) bytes *= loop.count;

  const auto outer = std::ranges::find_if(layout.loops, [](auto loop) { return loop.count > 1; });
  if (outer == layout.loops.end() || (outer + 1 == layout.loops.end() && outer->stride == 1)) {
    stream.copy(start, {out, bytes});
  } else if (span <= kWindowBytes) {
    const auto window = std::make_unique_for_overwrite<std::byte[]>(span);
    stream.copy(start, {window.get(), span});
    gather(layout, width_of(entry), window.get(), out);
  } else {
    const std::int64_t count = outer->count;
    outer->count = count / 2;
    std::byte* middle = collect(stream, entry, layout, out);
    layout.start += outer->count * outer->stride;
    outer->count = count - outer->count;
    collect(stream, entry, layout, middle);
  }
  return out + bytes;
}

/// The dimensions from the largest stride to the smallest.
std::vector<std::size_t> stored_order(const Entry& entry) {
  std::vector<std::size_t> order(entry.strides.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](auto dim) { return entry.strides[dim]; });
  return order;
}

bool is_transposed(const Entry& entry) {
  std::vector<std::size_t> order = stored_order(entry);
  std::erase_if(order, [&](std::size_t dim) { return entry.shape[dim] == 1; });
  return !std::ranges::is_sorted(order);
}

/// A box of a transposed tensor, decoded but still in the stored order.
class Slab {
 public:
  Slab(const ByteStream& stream, const Entry& entry, const Box& box)
      : box_(box),
        unread_(element_count(box)),
        reservation_(Expense::decoders, {unread_ * width_of(entry)}),
        data_(std::make_unique_for_overwrite<std::byte[]>(unread_ * width_of(entry))),
        view_{.dtype = entry.dtype, .shape = Shape(box.size()), .strides = Shape(box.size())} {
    Entry permuted;
    Box permuted_box;
    std::int64_t stride = unread_;
    for (const std::size_t dim : stored_order(entry)) {
      permuted.shape.push_back(entry.shape[dim]);
      permuted.strides.push_back(entry.strides[dim]);
      permuted_box.push_back(box[dim]);
      view_.shape[dim] = box[dim].count;
      view_.strides[dim] = stride /= box[dim].count;
    }
    collect(stream, entry, Layout(permuted, permuted_box), data_.get());
  }

  Amount size() const { return reservation_.amount(); }
  bool is_used_up() const { return unread_ <= 0; }

  /// `box` must lie within the slab's.
  void read(Box box, std::byte* out) {
    for (std::size_t dim = 0; dim < box.size(); ++dim) {
      box[dim].start = (box[dim].start - box_[dim].start) / box_[dim].step;
      box[dim].step /= box_[dim].step;
    }
    const Layout layout(view_, box);
    gather(layout, width_of(view_), &data_[layout.start * width_of(view_)], out);
    unread_ -= element_count(box);
  }

 private:
  Box box_;
  std::int64_t unread_;
  Reservation reservation_;
  std::unique_ptr<std::byte[]> data_;
  Entry view_;
};

/// A tensor is cut into slabs of `length` indices of `dim`, each with all of the later dimensions.
struct Tiling {
  Tiling(const Entry& entry, std::int64_t slab_bytes) : dim(entry.shape.size() - 1) {
    length = slab_bytes / width_of(entry);
    for (; dim > 0 && entry.shape[dim] <= length; --dim) length /= entry.shape[dim];
  }

  /// How many boundaries between slabs the box crosses. A large number stands for "several".
  std::int64_t crossings(const Box& box) const {
    if (std::any_of(box.begin(), box.begin() + dim, [](Run run) { return run.count > 1; })) {
      return kMostSlabBytes;
    }
    const Run run = box[dim];
    return (run.start + (run.count - 1) * run.step) / length - run.start / length;
  }

  /// The slab in which `box` starts.
  Box slab(const Shape& shape, Box box) const {
    for (std::size_t i = 0; i < box.size(); ++i) {
      box[i] = i < dim ? Run{box[i].start, 1, 1} : Run{i == dim ? box[i].start : 0, 1, shape[i]};
    }
    box[dim].start -= box[dim].start % length;
    box[dim].count = std::min(length, shape[dim] - box[dim].start);
    return box;
  }

  std::size_t dim;
  std::int64_t length;
};

}  // namespace

void ByteStream::read(const Entry& entry, const Box& box, std::byte* out) const {
  const Layout layout(entry, box);
  if (!is_transposed(entry)) {
    collect(*this, entry, layout, out);
    return;
  }
  if (slab_bytes_ == 0) slab_bytes_ = affordable_slab_bytes();
  const std::int64_t slab_bytes = slab_bytes_;
  const Tiling tiling(entry, slab_bytes);
  const bool is_compact = layout.end() - layout.start <= 4 * element_count(box);
  if (is_compact || tiling.crossings(box) > 1) return Slab(*this, entry, box).read(box, out);

  const Box whole = tiling.slab(entry.shape, box);
  if (tiling.crossings(box) == 1) {
    Box head = box;
    Box tail = box;
    const Run run = box[tiling.dim];
    const std::int64_t boundary = whole[tiling.dim].start + tiling.length;
    const std::int64_t count = head[tiling.dim].count = (boundary - run.start - 1) / run.step + 1;
    tail[tiling.dim] = {run.start + count * run.step, run.step, run.count - count};
    read(entry, head, out);
    return read(entry, tail, out + element_count(head) * width_of(entry));
  }

  std::string key =
      fmt::format("slab {} {} {} {} {} {}", serial_, slab_bytes, entry.offset, width_of(entry),
                  shape_text(entry.shape), shape_text(entry.strides));
  for (const Run& run : whole) key += fmt::format(" {}", run.start);
  if (const auto turn = slab_turns_.take(0, poll_thread); slab_bytes_ == slab_bytes) {
    auto slab = shelf::take<Slab>(key);
    if (!slab && (slab_bytes_ = affordable_slab_bytes()) == slab_bytes) {
      slab = std::make_shared<Slab>(*this, entry, whole);
    }
    if (slab) {
      slab->read(box, out);
      if (!slab->is_used_up()) shelf::put(key, slab, slab->size());
      return;
    }
  }
  read(entry, box, out);  // With slabs of the new size.
}

}  // namespace tensord
