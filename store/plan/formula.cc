#include "store/plan/formula.h"

#include <algorithm>
#include <numeric>

#include "store/base/fail.h"
#include "store/base/overloaded.h"
#include "store/base/text.h"

namespace tensord {

Layout Formula::View::layout(const Box& box) const {
  Layout layout(shape_of(box), strides, box);
  layout.start += start;
  return layout;
}

void Formula::Concat::split(Box box,
                            const std::function<void(const Ptr&, const Box&)>& visit) const {
  for (Run left = box[dim]; left.count > 0;) {
    const auto end = std::ranges::upper_bound(ends, left.start);
    const Ptr& input = inputs[end - ends.begin()];
    const std::int64_t count = std::min(left.count, (*end - left.start - 1) / left.step + 1);
    box[dim] = {left.start - (*end - input->shape[dim]), left.step, count};
    visit(input, box);
    left = {left.start + count * left.step, left.step, left.count - count};
  }
}

namespace formula {
namespace {

using Ptr = Formula::Ptr;
using Stored = Formula::Stored;
using View = Formula::View;
using Concat = Formula::Concat;

Ptr make(Formula formula) { return std::make_shared<const Formula>(std::move(formula)); }

void check_inputs(std::size_t count) {
  if (count > kMaxInputs) {
    fail(ErrorCode::limit, "a derived tensor can be made of {} stored ones, or sections of them",
         with_commas(kMaxInputs));
  }
}

std::int64_t product(const Shape& shape, std::size_t begin, std::size_t end) {
  return std::accumulate(shape.data() + begin, shape.data() + end, std::int64_t{1},
                         std::multiplies());
}

Shape row_major(const Shape& shape) {
  Shape strides(shape.size());
  std::exclusive_scan(shape.rbegin(), shape.rend(), strides.rbegin(), std::int64_t{1},
                      std::multiplies());
  return strides;
}

View as_view(const Ptr& input) {
  const auto* view = std::get_if<View>(&input->form);
  return view != nullptr ? *view : View{input, 0, row_major(input->shape)};
}

Ptr make_view(View view, Shape shape) {
  return make({std::move(shape), view.base->dtype, view.base->input_count, std::move(view)});
}

Ptr empty(const Ptr& input, const Shape& shape) {
  return make_view({as_view(input).base, 0, Shape(shape.size())}, shape);
}

/// Whether the view is its base in another shape.
bool is_whole(const View& view, const Shape& shape) {
  return element_count(shape) == element_count(view.base->shape) &&
         view.layout(whole_box(shape)).is_contiguous();
}

Ptr view_of(View view, const Shape& shape) {
  return is_whole(view, shape) ? reshape(view.base, shape) : make_view(std::move(view), shape);
}

template <typename Change>
Ptr change_inputs(const Concat& joined, std::size_t dim, const Change& change) {
  std::vector<Ptr> inputs(joined.inputs.size());
  std::ranges::transform(joined.inputs, inputs.begin(), change);
  return concat(inputs, dim);
}

/// If the inputs are all cut alike along an outer dimension, joins their cuts one by one. Stacks of
/// experts that are joined so become a plain sequence of stored tensors.
Ptr concat_outermost_last(const std::vector<Ptr>& inputs, std::size_t dim) {
  const auto* first = std::get_if<Concat>(&inputs[0]->form);
  const auto is_alike = [&](const Ptr& input) {
    const auto* other = std::get_if<Concat>(&input->form);
    return other != nullptr && other->dim == first->dim && other->ends == first->ends;
  };
  if (first == nullptr || first->dim >= dim || !std::ranges::all_of(inputs, is_alike)) return {};
  std::vector<Ptr> cuts;
  std::vector<Ptr> row(inputs.size());
  for (std::size_t i = 0; i < first->inputs.size(); ++i) {
    std::ranges::transform(inputs, row.begin(), [i](const Ptr& input) {
      return std::get<Concat>(input->form).inputs[i];
    });
    cuts.push_back(concat(row, dim));
  }
  return concat(cuts, first->dim);
}

Ptr select_box(const Ptr& input, const Box& box) {
  const Shape shape = shape_of(box);
  if (shape == input->shape) return input;
  if (const auto* joined = std::get_if<Concat>(&input->form)) {
    std::vector<Ptr> inputs;
    joined->split(
        box, [&](const Ptr& one, const Box& part) { inputs.push_back(select_box(one, part)); });
    return concat(inputs, joined->dim);
  }
  View view = as_view(input);
  for (std::size_t dim = 0; dim < box.size(); ++dim) {
    view.start += box[dim].start * view.strides[dim];
    if (box[dim].count > 1) view.strides[dim] *= box[dim].step;
  }
  return view_of(std::move(view), shape);
}

/// The concatenation of the reshaped inputs, if each is a whole number of the new shape's rows.
Ptr reshape_inputs(const Concat& joined, const Shape& from, const Shape& to) {
  const std::int64_t outer = product(from, 0, joined.dim);
  std::size_t dim = 0;
  while (product(to, 0, dim + 1) <= outer) ++dim;
  const std::int64_t step = outer * product(to, dim + 1, to.size());
  const auto fits = [&](const Ptr& input) { return element_count(input->shape) % step == 0; };
  if (product(to, 0, dim) != outer || !std::ranges::all_of(joined.inputs, fits)) return {};
  return change_inputs(joined, dim, [&](const Ptr& input) {
    Shape shape = to;
    shape[dim] = element_count(input->shape) / step;
    return reshape(input, shape);
  });
}

/// The strides that give the elements of `layout` that shape, if no dimension spans two loops.
std::optional<Shape> strides_for(Layout layout, const Shape& shape) {
  Shape strides(shape.size());
  for (std::size_t dim = shape.size(); dim-- > 0;) {
    if (shape[dim] == 1) continue;
    while (layout.loops.back().count == 1) layout.loops.pop_back();
    Layout::Loop& loop = layout.loops.back();
    if (loop.count % shape[dim] != 0) return std::nullopt;
    strides[dim] = loop.stride;
    loop = {loop.count / shape[dim], loop.stride * shape[dim]};
  }
  return strides;
}

void append_key(const Formula& formula, std::string& key) {
  const auto out = std::back_inserter(key);
  const auto of_stored = [&](const Stored& stored) {
    fmt::format_to(out, "{}{}", stored.weight != nullptr ? '$' : '#', stored.number);
    if (stored.chunk > 0) fmt::format_to(out, ".{}", stored.chunk);
    for (const DType dtype : stored.roundings) fmt::format_to(out, ">{}", to_string(dtype));
  };
  const auto of_view = [&](const View& view) {
    if (is_whole(view, formula.shape)) return append_key(*view.base, key);
    const Layout layout = view.layout(whole_box(formula.shape));
    fmt::format_to(out, "[{}", layout.start);
    for (const auto& [count, stride] : layout.loops) fmt::format_to(out, " {}*{}", count, stride);
    append_key(*view.base, key);
    key += ']';
  };
  const auto of_concat = [&](const Concat& joined) {
    const std::int64_t rows = product(formula.shape, 0, joined.dim);
    if (rows > 1) fmt::format_to(out, "({}", rows);
    for (const Ptr& input : joined.inputs) {
      if (rows > 1) key += '|';
      append_key(*input, key);
    }
    if (rows > 1) key += ')';
  };
  std::visit(Overloaded{of_stored, of_view, of_concat}, formula.form);
}

Ptr assembled(const Assembly& assembly, std::uint32_t number, std::uint32_t& chunks) {
  std::vector<Ptr> inputs;
  for (const Entry& chunk : assembly.chunks) {
    inputs.push_back(chunk.assembly
                         ? assembled(*chunk.assembly, number, chunks)
                         : make({chunk.shape, chunk.dtype, 1,
                                 Stored{.entry = &chunk, .number = number, .chunk = ++chunks}}));
  }
  return concat(inputs, assembly.dim);
}

}  // namespace

Ptr stored(const Entry& entry, std::uint32_t number) {
  if (std::uint32_t chunks = 0; entry.assembly) return assembled(*entry.assembly, number, chunks);
  return make({entry.shape, entry.dtype, 1, Stored{&entry, number}});
}

Ptr decoded(const Weight& weight) {
  const Entry& entry = weight.entry;
  const Ptr matrix =
      make({entry.shape, entry.dtype, 1, Stored{&entry, weight.parts[0], {}, &weight}});
  if (!weight.is_transposed) return reshape(matrix, weight.shape);
  Shape shape = weight.shape;
  std::swap(shape.back(), shape.end()[-2]);
  return transpose(reshape(matrix, shape), shape.size() - 1, shape.size() - 2);
}

Ptr concat(const std::vector<Ptr>& inputs, std::size_t dim) {
  Formula whole{inputs[0]->shape, inputs[0]->dtype, 0, Concat{{}, dim, {}}};
  Concat& joined = std::get<Concat>(whole.form);
  whole.shape[dim] = 0;
  for (const Ptr& input : inputs) {
    if (input->dtype != whole.dtype) whole.dtype.reset();
    check_inputs(whole.input_count += input->input_count);
    const auto* inner = std::get_if<Concat>(&input->form);
    const bool is_flattened = inner != nullptr && inner->dim == dim;
    for (const Ptr& part : is_flattened ? std::span(inner->inputs) : std::span(&input, 1)) {
      if (part->shape[dim] == 0) continue;
      joined.inputs.push_back(part);
      joined.ends.push_back(whole.shape[dim] += part->shape[dim]);
      element_count(whole.shape);  // It throws before a size can overflow.
    }
  }
  if (element_count(whole.shape) == 0) return empty(inputs[0], whole.shape);
  if (joined.inputs.size() == 1) return joined.inputs[0];
  if (Ptr regrouped = concat_outermost_last(joined.inputs, dim)) return regrouped;
  return make(std::move(whole));
}

Ptr select(const Ptr& input, const Selection& selection) {
  if (element_count(selection.shape()) == 0) return empty(input, selection.shape());
  const auto& axes = selection.axes();
  Box box;
  for (const Selection::Axis& axis : axes) box.push_back(axis[0]);
  const auto cut = std::ranges::find_if(axes, [](const auto& axis) { return axis.size() > 1; });
  if (cut == axes.end()) return reshape(select_box(input, box), selection.shape());
  const std::size_t dim = cut - axes.begin();
  std::vector<Ptr> sections;
  std::size_t input_count = 0;
  for (const Run& run : *cut) {
    box[dim] = run;
    check_inputs(input_count += sections.emplace_back(select_box(input, box))->input_count);
  }
  return concat(sections, dim);
}

Ptr permute(const Ptr& input, const std::vector<std::size_t>& dims) {
  const auto permuted = [&](const Shape& values) {
    Shape moved(dims.size());
    std::ranges::transform(dims, moved.begin(), [&](std::size_t dim) { return values[dim]; });
    return moved;
  };
  if (element_count(input->shape) == 0) return empty(input, permuted(input->shape));
  if (const auto* joined = std::get_if<Concat>(&input->form)) {
    return change_inputs(*joined, std::ranges::find(dims, joined->dim) - dims.begin(),
                         [&](const Ptr& one) { return permute(one, dims); });
  }
  View view = as_view(input);
  view.strides = permuted(view.strides);
  return view_of(std::move(view), permuted(input->shape));
}

Ptr transpose(const Ptr& input, std::size_t one, std::size_t other) {
  std::vector<std::size_t> dims(input->shape.size());
  std::iota(dims.begin(), dims.end(), 0);
  std::swap(dims[one], dims[other]);
  return permute(input, dims);
}

Ptr reshape(const Ptr& input, const Shape& shape) {
  if (shape == input->shape) return input;
  if (element_count(shape) == 0) return empty(input, shape);
  if (const auto* joined = std::get_if<Concat>(&input->form)) {
    if (Ptr reshaped = reshape_inputs(*joined, input->shape, shape)) return reshaped;
  } else if (const auto* view = std::get_if<View>(&input->form)) {
    if (auto strides = strides_for(view->layout(whole_box(input->shape)), shape)) {
      return view_of({view->base, view->start, std::move(*strides)}, shape);
    }
  }
  return make_view({input, 0, row_major(shape)}, shape);
}

Ptr cast(const Ptr& input, DType dtype) {
  if (input->dtype == dtype) return input;
  Formula result = *input;
  result.dtype = dtype;
  const auto of_stored = [&](Stored& stored) {
    // Every cast goes through f32, and one to the dtype that the values have changes nothing.
    const DType had = stored.roundings.empty() ? stored.entry->dtype : stored.roundings.back();
    if (input->dtype != DType::f32 && input->dtype != had) {
      stored.roundings.push_back(*input->dtype);
    }
    if (!stored.roundings.empty() && stored.roundings.back() == dtype) stored.roundings.pop_back();
  };
  const auto of_view = [&](View& view) { view.base = cast(view.base, dtype); };
  const auto of_concat = [&](Concat& joined) {
    for (Ptr& one : joined.inputs) one = cast(one, dtype);
  };
  std::visit(Overloaded{of_stored, of_view, of_concat}, result.form);
  return make(std::move(result));
}

void for_each_stored(const Formula& formula, const std::function<void(const Stored&)>& visit) {
  const auto of_view = [&](const View& view) { for_each_stored(*view.base, visit); };
  const auto of_concat = [&](const Concat& joined) {
    for (const Ptr& input : joined.inputs) for_each_stored(*input, visit);
  };
  std::visit(Overloaded{[&](const Stored& stored) { visit(stored); }, of_view, of_concat},
             formula.form);
}

std::string key(const Formula& formula) {
  std::string text;
  append_key(formula, text);
  return text;
}

}  // namespace formula
}  // namespace tensord
