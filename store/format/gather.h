// Where the elements of a box lie, and how to collect them from strided memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "store/format/index.h"

namespace tensord {

/// A box of an entry as loops over memory. Everything counts elements from the entry's first.
struct Layout {
  struct Loop {
    std::int64_t count;
    std::int64_t stride;
  };

  /// `box` must not be empty.
  Layout(const Entry& entry, const Box& box) : Layout(entry.shape, entry.strides, box) {}
  /// No strides stand for row-major order.
  Layout(const Shape& shape, const Shape& strides, const Box& box);

  std::int64_t count() const;
  bool is_contiguous() const {
    return count() == loops.back().count && (loops.back().stride == 1 || count() == 1);
  }

  /// The box of a row-major tensor that has these elements in this order, if there is one.
  std::optional<Box> as_box(const Shape& shape) const;

  /// One past the furthest element.
  std::int64_t end() const;

  /// Calls visit(offset) for each combination of all loops but the innermost `inner`, in order.
  template <typename Visit>
  void for_each_offset(std::size_t inner, const Visit& visit) const {
    std::vector<std::int64_t> indices(loops.size() - inner);
    for (std::int64_t offset = start;;) {
      visit(offset);
      std::size_t dim = indices.size();
      for (; dim > 0 && ++indices[dim - 1] == loops[dim - 1].count; --dim) {
        offset -= (loops[dim - 1].count - 1) * loops[dim - 1].stride;
        indices[dim - 1] = 0;
      }
      if (dim == 0) return;
      offset += loops[dim - 1].stride;
    }
  }

  std::int64_t start = 0;
  /// Outermost first, and at least two. Two loops that step through memory as one are merged.
  std::vector<Loop> loops;
};

/// Copies the elements of `layout`, of `element_bytes` each, to consecutive places at `out`.
/// `first` points at the element at layout.start.
void gather(const Layout& layout, std::size_t element_bytes, const std::byte* first,
            std::byte* out);

/// Copies `rows` consecutive rows of `bytes` each to places that are `stride` bytes apart.
void scatter(const std::byte* in, std::int64_t rows, std::size_t bytes, std::byte* out,
             std::size_t stride);

}  // namespace tensord
