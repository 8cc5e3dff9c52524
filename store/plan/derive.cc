#include "store/plan/derive.h"

#include <algorithm>
#include <numeric>

#include "store/base/fail.h"
#include "store/base/text.h"

namespace tensord {
namespace {

using Ptr = Formula::Ptr;

std::size_t dimension(std::int64_t dim, const Shape& shape) {
  const std::int64_t rank = std::ssize(shape);
  if (dim < -rank || dim >= rank) {
    fail(ErrorCode::out_of_range, "the shape {} has no dimension {}", shape_text(shape), dim);
  }
  return dim < 0 ? dim + rank : dim;
}

Ptr checked_reshape(const Ptr& input, const Shape& wanted) {
  if (wanted.size() > kMaxRank) fail(ErrorCode::limit, "a tensor can have {} dimensions", kMaxRank);
  Shape shape = wanted;
  const std::int64_t count = element_count(input->shape);
  const auto rest = std::ranges::find(shape, -1);
  if (rest != shape.end()) *rest = 1;
  const bool is_shape = std::ranges::all_of(shape, [](std::int64_t size) { return size >= 0; });
  if (is_shape && rest != shape.end() && element_count(shape) > 0) {
    *rest = count / element_count(shape);
  }
  if (!is_shape || element_count(shape) != count) {
    fail(ErrorCode::invalid_argument, "the shape {} cannot become {}", shape_text(input->shape),
         shape_text(wanted));
  }
  return formula::reshape(input, shape);
}

Ptr with_new_dimension(const Ptr& input, std::int64_t dim) {
  Shape shape = input->shape;
  shape.push_back(1);
  const auto place = shape.begin() + static_cast<std::int64_t>(dimension(dim, shape));
  std::rotate(place, shape.end() - 1, shape.end());
  return checked_reshape(input, shape);
}

Ptr checked_cast(const Ptr& input, DType dtype) {
  if (input->dtype == dtype) return input;
  formula::for_each_stored(
      *input, [&](const Formula::Stored& stored) { check_cast(*stored.entry, dtype); });
  if (!is_target(dtype)) {
    fail(ErrorCode::invalid_argument, "cast it to f32, f16 or bf16, not to {}", to_string(dtype));
  }
  return formula::cast(input, dtype);
}

/// For each step, whether a cast applies to its outcome, there or later.
std::vector<bool> steps_that_are_cast(const Request& request) {
  const std::vector<Derived::Step>& steps = request.derived->steps();
  std::vector<bool> are_cast(steps.size());
  // Backwards, each step is the last of one input that a later step waits for.
  std::vector<std::pair<std::int64_t, bool>> waiting{
      {1, request.dtype && is_target(*request.dtype)}};
  for (std::size_t i = steps.size(); i-- > 0 && !waiting.empty();) {
    const auto* dtype = std::get_if<DType>(&steps[i]);
    are_cast[i] = waiting.back().second || (dtype != nullptr && is_target(*dtype));
    if (--waiting.back().first <= 0) waiting.pop_back();
    if (std::holds_alternative<Derived::Stored>(steps[i])) continue;
    const auto* join = std::get_if<Derived::Join>(&steps[i]);
    waiting.emplace_back(join != nullptr ? std::max<std::int64_t>(join->inputs, 1) : 1,
                         are_cast[i]);
  }
  return are_cast;
}

/// Runs the steps of a derived tensor.
class Machine {
 public:
  explicit Machine(const Index& index) : index_(index) {}

  /// With `is_scaled`, the name of a quantised weight means its values, and not its codes.
  void run(const Derived::Step& step, bool is_scaled) {
    const auto* stored = is_scaled ? std::get_if<Derived::Stored>(&step) : nullptr;
    const Weight* weight = stored != nullptr ? weight_for(index_, stored->name) : nullptr;
    weight != nullptr ? stack_.push_back({formula::decoded(*weight), 0}) : std::visit(*this, step);
  }

  void operator()(const Derived::Stored& step) {
    const std::uint32_t number = index_.number_of(step.name);
    stack_.push_back({formula::stored(index_[number], index_.original(number)), 0});
  }

  void operator()(const Derived::Join& step) {
    std::vector<Ptr> inputs = take(step.inputs);
    const Shape first = inputs[0]->shape;
    const std::size_t dim = step.stacks ? SIZE_MAX : dimension(step.dim, first);
    for (Ptr& input : inputs) {
      Shape rest = input->shape;
      if (dim < rest.size()) rest[dim] = first[dim];
      if (rest != first) {
        fail(ErrorCode::invalid_argument, "the shapes {} and {} cannot be {} along dimension {}",
             shape_text(first), shape_text(input->shape), step.stacks ? "stacked" : "concatenated",
             step.dim);
      }
      if (step.stacks) input = with_new_dimension(input, step.dim);
    }
    put(formula::concat(inputs, dimension(step.dim, inputs[0]->shape)));
  }

  void operator()(const Slice& step) {
    const Ptr input = take(1)[0];
    put(formula::select(input, Selection(input->shape, step)));
  }

  void operator()(const Derived::Transpose& step) {
    const Ptr input = take(1)[0];
    put(formula::transpose(input, dimension(step.first, input->shape),
                           dimension(step.second, input->shape)));
  }

  void operator()(const Derived::Permute& step) {
    const Ptr input = take(1)[0];
    std::vector<std::size_t> all(input->shape.size());
    std::iota(all.begin(), all.end(), 0);
    std::vector<std::size_t> dims(step.dims.size());
    std::ranges::transform(step.dims, dims.begin(),
                           [&](std::int64_t dim) { return dimension(dim, input->shape); });
    if (!std::ranges::is_permutation(dims, all)) {
      fail(ErrorCode::invalid_argument, "{} does not name each dimension of the shape {} once",
           shape_text(step.dims), shape_text(input->shape));
    }
    put(formula::permute(input, dims));
  }

  void operator()(const Derived::Reshape& step) { put(checked_reshape(take(1)[0], step.shape)); }

  void operator()(DType step) { put(checked_cast(take(1)[0], step)); }

  Ptr outcome() const {
    if (stack_.size() != 1) {
      fail(ErrorCode::invalid_argument, "its steps leave {} tensors, not one", stack_.size());
    }
    return stack_[0].formula;
  }

 private:
  struct Value {
    Ptr formula;
    std::size_t depth;
  };

  std::vector<Ptr> take(std::int64_t count) {
    if (count < 1) fail(ErrorCode::invalid_argument, "there is nothing to join");
    if (count > std::ssize(stack_)) fail(ErrorCode::invalid_argument, "a step lacks its inputs");
    std::vector<Ptr> inputs;
    taken_depth_ = 0;
    for (Value& value : std::span(stack_).last(count)) {
      inputs.push_back(std::move(value.formula));
      taken_depth_ = std::max(taken_depth_, value.depth);
    }
    stack_.resize(stack_.size() - count);
    if (taken_depth_ == kMaxDepth) {
      fail(ErrorCode::limit, "its operations can be nested {} deep", kMaxDepth);
    }
    return inputs;
  }

  void put(Ptr formula) { stack_.push_back({std::move(formula), taken_depth_ + 1}); }

  const Index& index_;
  std::vector<Value> stack_;
  std::size_t taken_depth_ = 0;
};

Ptr formula_of(const Index& index, const Request& request) {
  Machine machine(index);
  const std::vector<Derived::Step>& steps = request.derived->steps();
  const std::vector<bool> are_cast = steps_that_are_cast(request);
  for (std::size_t i = 0; i < steps.size(); ++i)
    machine.run(steps[i], request.scaled && are_cast[i]);
  Ptr result = machine.outcome();
  if (request.dtype) result = checked_cast(result, *request.dtype);
  if (!result->dtype) {
    fail(ErrorCode::invalid_argument, "its inputs have several dtypes. Ask for f32, f16 or bf16.");
  }
  const auto selection = selection_of(result->shape, request.slice, request.shard);
  return selection ? formula::select(result, *selection) : result;
}

/// The slice of one stored tensor that has the formula's elements in its order, if there is one.
std::optional<Slice> as_slice(const Formula& formula) {
  const auto* view = std::get_if<Formula::View>(&formula.form);
  const auto* stored =
      std::get_if<Formula::Stored>(view != nullptr ? &view->base->form : &formula.form);
  if (stored == nullptr || !stored->roundings.empty() || stored->weight != nullptr ||
      stored->chunk > 0) {
    return std::nullopt;
  }
  if (view == nullptr) return Slice{};
  const auto box = view->layout(whole_box(formula.shape)).as_box(stored->entry->shape);
  if (!box) return std::nullopt;
  Slice slice;
  for (const auto& [start, step, count] : *box) {
    slice.emplace_back(Range{start, start + (count - 1) * step + 1, step});
  }
  return slice;
}

Plan plan_of(const Index& index, const Request& request, bool is_named) {
  const Ptr outcome = formula_of(index, request);
  Derivation derivation{request, outcome->shape, is_named};
  Plan plan{.dtype = *outcome->dtype, .elements = element_count(outcome->shape)};
  std::uint64_t stored_elements = 0;
  formula::for_each_stored(*outcome, [&](const Formula::Stored& stored) {
    poll_sometimes();
    if (plan.entry == nullptr) {
      plan.entry = stored.entry;
      plan.number = stored.number;
      derivation.is_of_one_dtype = true;
    }
    derivation.is_of_one_dtype &= stored.entry->dtype == plan.entry->dtype &&
                                  stored.roundings.empty() && stored.weight == nullptr;
    derivation.files.push_back(stored.entry->file);
    if (stored.weight != nullptr) {
      for (const std::uint32_t part : stored.weight->parts)
        derivation.files.push_back(index[part].file);
    }
    stored_elements += element_count(stored.entry->shape);
  });
  if (const auto slice = plan.elements > 0 ? as_slice(*outcome) : std::nullopt) {
    plan = make_plan(
        index, {.name = plan.entry->name, .dtype = plan.dtype, .slice = *slice, .scaled = false});
  } else if (info(plan.dtype).block_length > 1 || info(plan.dtype).kind == DTypeKind::quantised) {
    fail(ErrorCode::invalid_argument,
         "{} cannot be rearranged as stored. Ask for f32, f16 or bf16.", to_string(plan.dtype));
  } else {
    derivation.formula = outcome;
    if (plan.elements > 0) derivation.key = formula::key(*outcome);
    derivation.is_partial = stored_elements > static_cast<std::uint64_t>(plan.elements);
  }
  std::ranges::sort(derivation.files);
  derivation.files.erase(std::unique(derivation.files.begin(), derivation.files.end()),
                         derivation.files.end());
  plan.derivation = std::make_shared<const Derivation>(std::move(derivation));
  return plan;
}

}  // namespace

const Weight* weight_for(const Index& index, const std::string& name) {
  if (index.weights().empty()) return nullptr;
  const Weight* weight = index.weight_named(name);
  if (weight != nullptr && !weight->refusal.empty()) {
    fail(ErrorCode::unsupported,
         "{} cannot be decoded: {}. Its stored tensors can be had with no dtype.", quote(name),
         printable(weight->refusal));
  }
  const auto number = weight == nullptr ? index.find(name) : std::nullopt;
  const Weight* owner = number ? index.weight_with_part(*number) : nullptr;
  if (owner != nullptr && owner->parts[0] == number) {
    fail(ErrorCode::invalid_argument, "{} has only the codes of {}. Ask for that, or for no dtype.",
         quote(name), quote(owner->entry.name));
  }
  return weight;
}

Plan plan_named(const Index& index, Request request) {
  request.derived = Derived(request.name);
  try {
    return plan_of(index, request, /*is_named=*/true);
  } catch (const Error& error) {
    fail(error.code(), "{}: {}", quote(request.name), error.what());
  }
}

Plan derive(const Index& index, const Request& request) {
  try {
    return plan_of(index, request, /*is_named=*/false);
  } catch (const Error& error) {
    fail(error.code(), "the derived tensor{}: {}",
         request.name.empty() ? "" : " " + quote(request.name), error.what());
  }
}

}  // namespace tensord
