// Works out which elements of a tensor a slice or a shard selects, as boxes that can be read one by
// one.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "tensord/dtype.h"
#include "tensord/slice.h"

namespace tensord {

/// The indices start, start + step, ... of one dimension.
struct Run {
  std::int64_t start = 0;
  std::int64_t step = 1;
  std::int64_t count = 0;
};

/// One run for each dimension of a tensor. Its elements are taken in row-major order.
using Box = std::vector<Run>;

std::int64_t element_count(const Box& box);

/// All of a tensor.
Box whole_box(const Shape& shape);

Shape shape_of(const Box& box);

/// The elements that a slice or a shard takes from a tensor of a known shape.
class Selection {
 public:
  /// A dimension's runs, one after another. Only a shard with sections has more than one.
  using Axis = std::vector<Run>;

  /// Both throw if the request does not fit `source`.
  Selection(const Shape& source, const Slice& slice);
  Selection(const Shape& source, const Shard& shard);

  /// The shape of the result.
  const Shape& shape() const { return shape_; }

  /// One for each dimension of the source.
  const std::vector<Axis>& axes() const { return axes_; }

  /// Where the elements start in the row-major source, if they are consecutive there.
  std::optional<std::int64_t> flat_start() const { return flat_start_; }

  /// Whether every row of the result is made of whole blocks of `length` elements.
  bool keeps_blocks(std::int64_t length) const;

  /// Visits boxes that together are the result's elements [first, first + count), in order.
  void for_each_box(std::int64_t first, std::int64_t count,
                    const std::function<void(const Box&)>& visit) const;

  /// Equal for two selections of one tensor only if they take the same elements.
  std::string key() const;

 private:
  void find_flat_start();
  void visit_boxes(std::size_t dim, std::int64_t first, std::int64_t count, Box& box,
                   const std::function<void(const Box&)>& visit) const;

  Shape source_;
  Shape shape_;
  std::vector<Axis> axes_;
  std::optional<std::int64_t> flat_start_;
};

}  // namespace tensord
