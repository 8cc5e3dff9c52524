#include "tests/support/naive.h"

namespace tensord::test {

std::string Picked::take(const std::string& source, std::size_t element_bytes) const {
  std::string out;
  for (const std::int64_t at : positions) out.append(source, at * element_bytes, element_bytes);
  return out;
}

Picked pick_indices(const Shape& shape, const std::vector<std::vector<std::int64_t>>& indices) {
  Picked picked{{}, {0}};
  for (std::size_t dim = 0; dim < shape.size(); ++dim) {
    picked.shape.push_back(std::ssize(indices[dim]));
    std::vector<std::int64_t> longer;
    for (const std::int64_t outer : picked.positions) {
      for (const std::int64_t index : indices[dim]) longer.push_back(outer * shape[dim] + index);
    }
    picked.positions = std::move(longer);
  }
  return picked;
}

Picked pick(const Shape& shape, const Slice& slice) {
  Slice full;
  for (const auto& item : slice) {
    const bool is_ellipsis = std::holds_alternative<Ellipsis>(item);
    full.insert(full.end(), is_ellipsis ? shape.size() + 1 - slice.size() : 1,
                is_ellipsis ? Range{} : item);
  }
  full.resize(shape.size(), Range{});

  std::vector<std::vector<std::int64_t>> indices(shape.size());
  Shape kept;
  for (std::size_t dim = 0; dim < shape.size(); ++dim) {
    const auto wrap = [&](std::int64_t index) { return index < 0 ? index + shape[dim] : index; };
    if (const auto* index = std::get_if<std::int64_t>(&full[dim])) {
      indices[dim] = {wrap(*index)};
      continue;
    }
    const Range& range = std::get<Range>(full[dim]);
    for (std::int64_t i = std::max<std::int64_t>(wrap(range.start.value_or(0)), 0);
         i < shape[dim] && i < wrap(range.stop.value_or(shape[dim])); i += range.step) {
      indices[dim].push_back(i);
    }
    kept.push_back(std::ssize(indices[dim]));
  }
  return {kept, pick_indices(shape, indices).positions};
}

Slice random_slice(std::mt19937& random, const Shape& shape) {
  const auto between = [&](std::int64_t low, std::int64_t high) {
    return low + static_cast<std::int64_t>(random() % (high - low + 1));
  };
  Slice slice;
  for (const std::int64_t size : shape) {
    const auto bound = [&] {
      return random() % 2 ? std::optional(between(-size - 2, size + 2)) : std::nullopt;
    };
    if (size > 0 && random() % 5 == 0) {
      slice.emplace_back(between(-size, size - 1));
    } else {
      slice.emplace_back(Range{bound(), bound(), random() % 2 ? 1 : between(1, 5)});
    }
  }
  if (random() % 3 == 0) {
    const std::int64_t first = between(0, std::ssize(slice));
    const std::int64_t last = between(first, std::ssize(slice));
    const bool is_tail = last == std::ssize(slice);
    const auto at = slice.erase(slice.begin() + first, slice.begin() + last);
    if (!is_tail || random() % 2) slice.insert(at, Ellipsis{});
  }
  return slice;
}

}  // namespace tensord::test
