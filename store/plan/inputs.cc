#include "store/plan/inputs.h"

#include <algorithm>

#include "store/base/overloaded.h"
#include "store/plan/fill_stored.h"
#include "store/plan/fill_weight.h"

namespace tensord {
namespace {

using Visit = std::function<void(const InputRange&)>;

constexpr std::int64_t kSparse = 64;

InputRange input_of(const Part& part) {
  const Plan& plan = *part.plan;
  const Entry& entry = *plan.entry;
  const Extent extent = source_extent(part);
  // Every part of a transposed tensor spans nearly all of it, and the other parts fill the gaps.
  const bool is_strided = !entry.strides.empty();
  const Extent spanned = is_strided ? source_extent({&plan, 0, plan.elements}) : extent;
  const std::uint64_t used = byte_size(entry.dtype, is_strided ? plan.elements : part.count);
  return {&entry,
          {entry.file, extent},
          byte_size(entry.dtype, part.count),
          spanned.size() / kSparse > used};
}

void visit_stored(const Entry& entry, std::int64_t first, std::int64_t last, bool is_sparse,
                  const Visit& visit) {
  const Plan whole{&entry, 0, entry.dtype, element_count(entry.shape)};
  InputRange input = input_of({&whole, first, last - first});
  input.is_sparse |= is_sparse;
  visit(input);
}

void visit_weight(const Weight& weight, std::int64_t first, std::int64_t last, bool is_sparse,
                  const Visit& visit) {
  const std::int64_t width = weight.entry.shape[1];
  const std::int64_t rows = covering(first, last - first, width).count;
  const Tile tile = rows == 1 ? Tile{first / width, 1, first % width, last - first}
                              : Tile{first / width, rows, 0, width};
  for_each_read(*weight.encoding, tile, [&](const Entry& entry, const Box& box) {
    const std::int64_t start = box[0].start * entry.shape[1] + box[1].start;
    visit_stored(entry, start, start + (box[0].count - 1) * entry.shape[1] + box[1].count,
                 is_sparse, visit);
  });
}

/// Visits what the elements [first, last) need, as if all that lies between them were needed too.
void visit_range(const Formula& formula, std::int64_t first, std::int64_t last, bool is_sparse,
                 const Visit& visit) {
  const auto of_stored = [&](const Formula::Stored& stored) {
    stored.weight != nullptr ? visit_weight(*stored.weight, first, last, is_sparse, visit)
                             : visit_stored(*stored.entry, first, last, is_sparse, visit);
  };
  const auto of_view = [&](const Formula::View& view) {
    std::int64_t begin = INT64_MAX;
    std::int64_t end = 0;
    Selection(formula.shape, Slice{}).for_each_box(first, last - first, [&](const Box& box) {
      const Layout layout = view.layout(box);
      begin = std::min(begin, layout.start);
      end = std::max(end, layout.end());
    });
    const Layout all = view.layout(whole_box(formula.shape));
    visit_range(*view.base, begin, end,
                is_sparse || (all.end() - all.start) / kSparse > all.count(), visit);
  };
  const auto of_concat = [&](const Formula::Concat& joined) {
    const Shape& shape = formula.shape;
    const std::int64_t inner =
        element_count(Shape(shape.data() + joined.dim + 1, shape.data() + shape.size()));
    const std::int64_t row = shape[joined.dim] * inner;
    // Within one row, only some of the inputs need a look.
    const bool is_one_row = first / row == (last - 1) / row;
    const std::int64_t from = is_one_row ? first % row / inner : 0;
    const std::int64_t to = is_one_row ? (last - 1) % row / inner + 1 : shape[joined.dim];
    for (auto end = std::ranges::upper_bound(joined.ends, from); end != joined.ends.end(); ++end) {
      const Formula& input = *joined.inputs[end - joined.ends.begin()];
      const std::int64_t length = input.shape[joined.dim] * inner;
      const auto own_before = [&](std::int64_t place) {
        return place / row * length +
               std::clamp<std::int64_t>(place % row - (*end * inner - length), 0, length);
      };
      if (own_before(first) < own_before(last)) {
        visit_range(input, own_before(first), own_before(last), is_sparse, visit);
      }
      if (*end >= to) break;
    }
  };
  std::visit(Overloaded{of_stored, of_view, of_concat}, formula.form);
}

}  // namespace

void for_each_input(const Part& part, const Visit& visit) {
  if (part.count == 0) return;
  const Formula* formula = part.plan->formula();
  if (formula == nullptr) return visit(input_of(part));
  visit_range(*formula, part.first, part.first + part.count, false, visit);
}

}  // namespace tensord
