#include "store/plan/fill.h"

#include <algorithm>
#include <numeric>

#include "store/plan/fill_stored.h"
#include "store/plan/fill_weight.h"
#include "store/tensor/convert.h"
#include "store/tensor/transpose.h"

namespace tensord {
namespace {

/// Writes a box of one of a formula's inputs.
using FillInput = std::function<void(const Formula::Stored&, const Box&, DType, std::byte* out)>;

/// Evaluates a formula in one dtype. Where elements must change their order, they pass through a
/// scratch buffer about the size of the piece that is being filled. With a width of 0 it moves no
/// bytes, and only shows `fill_input` what it would ask for.
class Evaluator {
 public:
  Evaluator(DType dtype, std::size_t width, const FillInput& fill_input)
      : dtype_(dtype), width_(width), fill_input_(fill_input) {}

  void fill_range(const Formula& formula, std::int64_t first, std::int64_t count,
                  std::byte* out) const {
    Selection(formula.shape, Slice{}).for_each_box(first, count, [&](const Box& box) {
      fill_box(formula, box, out);
      out += element_count(box) * width_;
    });
  }

 private:
  std::unique_ptr<std::byte[]> scratch(std::int64_t count) const {
    return std::make_unique_for_overwrite<std::byte[]>(count * width_);
  }

  void fill_box(const Formula& formula, const Box& box, std::byte* out) const {
    std::visit([&](const auto& form) { this->fill_box(form, box, out); }, formula.form);
  }

  void fill_box(const Formula::Stored& stored, const Box& box, std::byte* out) const {
    if (stored.roundings.empty() || width_ == 0) return fill_input_(stored, box, dtype_, out);
    const std::int64_t count = element_count(box);
    auto values = scratch(count);
    auto rounded = scratch(count);
    fill_input_(stored, box, stored.roundings[0], values.get());
    for (std::size_t i = 1; i < stored.roundings.size(); ++i) {
      convert(stored.roundings[i - 1], values.get(), stored.roundings[i], rounded.get(), count);
      values.swap(rounded);
    }
    convert(stored.roundings.back(), values.get(), dtype_, out, count);
  }

  void fill_box(const Formula::Concat& joined, const Box& box, std::byte* out) const {
    const std::int64_t rows = element_count(Box(box.data(), box.data() + joined.dim));
    const std::size_t row_bytes = element_count(box) / rows * width_;
    joined.split(box, [&](const Formula::Ptr& input, const Box& part) {
      const std::size_t bytes = element_count(part) / rows * width_;
      if (rows == 1 || bytes == row_bytes) {
        fill_box(*input, part, out);
      } else {
        const auto values = scratch(element_count(part));
        fill_box(*input, part, values.get());
        scatter(values.get(), rows, bytes, out, row_bytes);
      }
      out += bytes;
    });
  }

  /// Reads the base in its own order, which suits the kernels, and then permutes.
  void fill_box(const Formula::View& view, const Box& box, std::byte* out) const {
    std::vector<std::size_t> dims;
    for (std::size_t dim = 0; dim < box.size(); ++dim) {
      if (box[dim].count > 1) dims.push_back(dim);
    }
    const auto stride_of = [&](std::size_t dim) { return -view.strides[dim]; };
    const Layout wanted = view.layout(box);
    if (std::ranges::is_sorted(dims, {}, stride_of)) return fill_layout(*view.base, wanted, out);

    if (dims.size() == 2 && (width_ == 2 || width_ == 4))
      return fill_transposed(*view.base, wanted, out);

    std::ranges::sort(dims, {}, stride_of);
    Formula::View sorted{view.base, wanted.start, {}};
    Shape sorted_shape;
    Shape scratch_strides(box.size());
    std::int64_t inner = wanted.count();
    for (const std::size_t dim : dims) {
      sorted.strides.push_back(view.strides[dim] * box[dim].step);
      sorted_shape.push_back(box[dim].count);
      scratch_strides[dim] = inner /= box[dim].count;
    }
    const auto values = scratch(wanted.count());
    fill_layout(*view.base, sorted.layout(whole_box(sorted_shape)), values.get());
    const Shape shape = shape_of(box);
    gather(Layout(shape, scratch_strides, whole_box(shape)), width_, values.get(), out);
  }

  /// A matrix whose columns are the base's rows. It goes in bands that stay in the second cache.
  void fill_transposed(const Formula& base, const Layout& wanted, std::byte* out) const {
    constexpr std::int64_t kBandElements = 32 << 10;
    const Layout::Loop rows = wanted.loops[0];
    const Layout::Loop columns = wanted.loops[1];
    const std::int64_t most =
        std::min<std::int64_t>(round_up(kBandElements / rows.count + 1, 64), columns.count);
    const auto values = scratch(most * rows.count);
    Layout band = wanted;
    for (std::int64_t left = 0; left < columns.count;
         left += most, band.start += most * columns.stride) {
      const std::int64_t count = std::min(most, columns.count - left);
      band.loops = {{count, columns.stride}, rows};
      fill_layout(base, band, values.get());
      transpose(width_, values.get(), count, rows.count, rows.count, out + left * width_,
                columns.count);
    }
  }

  /// The layout's elements ascend.
  void fill_layout(const Formula& base, Layout layout, std::byte* out) const {
    if (layout.is_contiguous()) return fill_range(base, layout.start, layout.count(), out);
    if (const auto box = layout.as_box(base.shape)) return fill_box(base, *box, out);
    // To fill a short gap and drop it is quicker than to start again after it.
    constexpr std::int64_t kMostSpanned = 1 << 16;
    constexpr std::int64_t kShortGap = 256;
    const std::int64_t span = layout.end() - layout.start;
    const Layout::Loop row = layout.loops.back();
    const std::int64_t runs = layout.count() / (row.stride == 1 ? row.count : 1);
    if (span <= kMostSpanned && span - layout.count() <= runs * kShortGap) {
      const auto values = scratch(span);
      fill_range(base, layout.start, span, values.get());
      return gather(layout, width_, values.get(), out);
    }
    Layout::Loop& outer =
        *std::ranges::find_if(layout.loops, [](auto loop) { return loop.count > 1; });
    const std::int64_t rest = outer.count - outer.count / 2;
    outer.count /= 2;
    fill_layout(base, layout, out);
    out += layout.count() * width_;
    layout.start += std::exchange(outer.count, rest) * outer.stride;
    fill_layout(base, layout, out);
  }

  const DType dtype_;
  const std::size_t width_;
  const FillInput& fill_input_;
};

}  // namespace

void fill(const Part& part, const FileOf& file_of, std::byte* out) {
  const Plan& plan = *part.plan;
  if (plan.formula() == nullptr) return fill_stored(part, file_of(*plan.entry), out);
  const auto read = [&](const Entry& entry, const Box& box, DType dtype, std::byte* to) {
    fill_stored(entry, box, dtype, file_of(entry), to);
  };
  evaluate(part, read, out);
}

void evaluate(const Part& part, const ReadBox& read, std::byte* out) {
  const FillInput fill_input = [&](const auto& input, const Box& box, DType dtype, std::byte* to) {
    input.weight != nullptr ? fill_weight(*input.weight->encoding, box, dtype, read, to)
                            : read(*input.entry, box, dtype, to);
  };
  const Plan& plan = *part.plan;
  Evaluator(plan.dtype, info(plan.dtype).block_bytes, fill_input)
      .fill_range(*plan.formula(), part.first, part.count, out);
}

void for_each_read(const Part& part, const std::function<void(const Entry&, const Box&)>& visit) {
  const FillInput show = [&](const auto& input, const Box& box, DType /*dtype*/,
                             std::byte* /*to*/) {
    if (input.weight == nullptr) return visit(*input.entry, box);
    const auto span = [](const Run& run) { return (run.count - 1) * run.step + 1; };
    for_each_read(*input.weight->encoding, {box[0].start, span(box[0]), box[1].start, span(box[1])},
                  visit);
  };
  Evaluator(part.plan->dtype, 0, show)
      .fill_range(*part.plan->formula(), part.first, part.count, nullptr);
}

}  // namespace tensord
