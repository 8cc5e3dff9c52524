#include "store/tensor/selection.h"

#include <algorithm>

#include "store/base/fail.h"
#include "store/base/text.h"

namespace tensord {
namespace {

Run resolve(const Range& range, std::int64_t size) {
  if (range.step <= 0) {
    fail(ErrorCode::invalid_argument, "a slice's step must be positive, not {}", range.step);
  }
  const auto clamp = [size](std::int64_t index) {
    return std::clamp<std::int64_t>(index < 0 ? index + size : index, 0, size);
  };
  const std::int64_t start = clamp(range.start.value_or(0));
  const std::int64_t stop = clamp(range.stop.value_or(size));
  if (start >= stop) return {};
  const std::int64_t count = (stop - start - 1) / range.step + 1;
  return {start, count == 1 ? 1 : range.step, count};
}

/// The rank's share of the `size` indices that begin at `start`.
Run split(const Shard& shard, std::int64_t start, std::int64_t size) {
  if (size % shard.unit != 0) {
    fail(ErrorCode::out_of_range, "the shard's unit, {}, does not divide the size {}", shard.unit,
         size);
  }
  const std::int64_t units = size / shard.unit;
  if (units == 0) return {};
  const std::int64_t each = (units - 1) / shard.world_size + 1;
  const std::int64_t first = std::min(std::min(shard.rank, units) * each, units);
  return {start + first * shard.unit, 1, std::min(each, units - first) * shard.unit};
}

std::int64_t length(const std::vector<Run>& axis) {
  std::int64_t total = 0;
  for (const Run& run : axis) total += run.count;
  return total;
}

}  // namespace

std::int64_t element_count(const Box& box) {
  std::int64_t product = 1;
  for (const Run& run : box) product *= run.count;
  return product;
}

Box whole_box(const Shape& shape) {
  Box box;
  for (const std::int64_t size : shape) box.push_back({0, 1, size});
  return box;
}

Shape shape_of(const Box& box) {
  Shape shape(box.size());
  std::ranges::transform(box, shape.begin(), &Run::count);
  return shape;
}

Selection::Selection(const Shape& source, const Slice& slice) : source_(source) {
  const auto ellipses = std::ranges::count_if(
      slice, [](const auto& item) { return std::holds_alternative<Ellipsis>(item); });
  if (ellipses > 1) fail(ErrorCode::invalid_argument, "a slice can have only one \"...\"");
  const std::size_t indexed = slice.size() - ellipses;
  if (indexed > source.size()) {
    fail(ErrorCode::out_of_range, "the slice has {} indices but the shape is {}", indexed,
         shape_text(source));
  }
  const auto take = [&](const Range& range) {
    axes_.push_back({resolve(range, source[axes_.size()])});
    shape_.push_back(axes_.back()[0].count);
  };
  for (const auto& item : slice) {
    if (const auto* range = std::get_if<Range>(&item)) {
      take(*range);
    } else if (const auto* index = std::get_if<std::int64_t>(&item)) {
      const std::int64_t size = source[axes_.size()];
      if (*index < -size || *index >= size) {
        fail(ErrorCode::out_of_range, "index {} is outside dimension {} of the shape {}", *index,
             axes_.size(), shape_text(source));
      }
      axes_.push_back({{*index < 0 ? *index + size : *index, 1, 1}});
    } else {
      for (std::size_t i = indexed; i < source.size(); ++i) take({});
    }
  }
  while (axes_.size() < source.size()) take({});
  find_flat_start();
}

Selection::Selection(const Shape& source, const Shard& shard) : Selection(source, Slice{}) {
  if (shard.rank < 0 || shard.rank >= shard.world_size || shard.unit < 1) {
    fail(ErrorCode::invalid_argument,
         "a shard needs 0 <= rank < world_size and unit >= 1, not rank {}, world_size {}, unit {}",
         shard.rank, shard.world_size, shard.unit);
  }
  const auto rank = std::ssize(source);
  if (shard.dim < -rank || shard.dim >= rank) {
    fail(ErrorCode::out_of_range, "the shape {} has no dimension {} to shard", shape_text(source),
         shard.dim);
  }
  const std::size_t dim = shard.dim < 0 ? shard.dim + rank : shard.dim;
  const Shape sections = shard.sections.empty() ? Shape{source[dim]} : shard.sections;
  const auto refuse_sections = [&] {
    fail(ErrorCode::out_of_range, "the sections {} do not add up to dimension {} of the shape {}",
         shape_text(sections), dim, shape_text(source));
  };
  Axis axis;
  std::int64_t start = 0;
  for (const std::int64_t size : sections) {
    if (size < 0 || size > source[dim] - start) refuse_sections();
    const Run run = split(shard, start, size);
    start += size;
    if (!axis.empty() && axis.back().start + axis.back().count == run.start) {
      axis.back().count += run.count;
    } else if (run.count > 0) {
      axis.push_back(run);
    }
  }
  if (start != source[dim]) refuse_sections();
  if (axis.empty()) axis.emplace_back();
  shape_[dim] = length(axis);
  axes_[dim] = std::move(axis);
  find_flat_start();
}

void Selection::find_flat_start() {
  flat_start_ = 0;
  if (element_count(shape_) == 0) return;
  std::int64_t stride = 1;
  bool inner_whole = true;
  for (std::size_t dim = axes_.size(); dim-- > 0;) {
    const Run& run = axes_[dim][0];
    if (axes_[dim].size() > 1 || run.step != 1 || (run.count > 1 && !inner_whole)) {
      flat_start_.reset();
      return;
    }
    *flat_start_ += run.start * stride;
    stride *= source_[dim];
    inner_whole &= run.count == source_[dim];
  }
}

bool Selection::keeps_blocks(std::int64_t block) const {
  if (block == 1) return true;
  if (flat_start_) return *flat_start_ % block == 0 && element_count(shape_) % block == 0;
  return source_.back() % block == 0 && std::ranges::all_of(axes_.back(), [&](const Run& run) {
           return run.step == 1 && run.start % block == 0 && run.count % block == 0;
         });
}

void Selection::for_each_box(std::int64_t first, std::int64_t count,
                             const std::function<void(const Box&)>& visit) const {
  Box box(axes_.size());
  if (count > 0) visit_boxes(0, first, count, box, visit);
}

// `box` fixes one index in each dimension before `dim`, and `first` counts from there.
void Selection::visit_boxes(std::size_t dim, std::int64_t first, std::int64_t count, Box& box,
                            const std::function<void(const Box&)>& visit) const {
  if (dim == axes_.size()) return visit(box);
  std::int64_t row = 1;
  bool rows_are_boxes = true;
  for (std::size_t inner = dim + 1; inner < axes_.size(); ++inner) {
    row *= length(axes_[inner]);
    rows_are_boxes &= axes_[inner].size() == 1;
  }
  while (count > 0) {
    const Run* run = axes_[dim].data();
    std::int64_t index = first / row;
    for (; index >= run->count; ++run) index -= run->count;
    const std::int64_t start = run->start + index * run->step;
    std::int64_t taken = 0;
    if (rows_are_boxes && first % row == 0 && count >= row) {
      box[dim] = {start, run->step, std::min(count / row, run->count - index)};
      for (std::size_t inner = dim + 1; inner < axes_.size(); ++inner) box[inner] = axes_[inner][0];
      visit(box);
      taken = box[dim].count * row;
    } else {
      box[dim] = {start, 1, 1};
      taken = std::min(count, row - first % row);
      visit_boxes(dim + 1, first % row, taken, box, visit);
    }
    first += taken;
    count -= taken;
  }
}

std::string Selection::key() const {
  std::string key;
  for (const Axis& axis : axes_) {
    for (const Run& run : axis) key += fmt::format("{}:{}:{} ", run.start, run.step, run.count);
    key += ',';
  }
  return key;
}

}  // namespace tensord
