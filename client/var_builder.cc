#include "tensord/var_builder.h"

#include <mutex>
#include <numeric>
#include <set>
#include <unordered_set>

#include "store/base/fail.h"
#include "store/base/text.h"
#include "store/plan/plan.h"
#include "store/tensor/selection.h"

namespace tensord {
namespace {

/// The variables that stand for stored tensors: its parts, or itself.
std::span<const Variable> stored_of(const Variable& variable) {
  return variable.parts.empty() ? std::span(&variable, 1) : std::span(variable.parts);
}

bool has(const Checkpoint& checkpoint, const std::string& name) {
  return checkpoint.contains(name) || checkpoint.find_quantised(name) != nullptr;
}

/// The shape in which the checkpoint gives `variable`. If it cannot be decoded, the request says
/// so.
const Shape& shape_in(const Checkpoint& checkpoint, const Variable& variable,
                      const CallOptions& call = {}) {
  const QuantisedWeight* weight = checkpoint.find_quantised(variable.stored_name, call);
  const bool is_stored =
      !is_target(variable.dtype) && checkpoint.contains(variable.stored_name, call);
  if (weight == nullptr || is_stored) return checkpoint.info(variable.stored_name, call).shape;
  return weight->refusal.empty() ? weight->shape : variable.shape;
}

/// The request for `variable`, once its shape is known to be right.
Request checked_request(const Checkpoint& checkpoint, const Variable& variable,
                        const CallOptions& call) {
  std::vector<Derived> inputs;
  for (const Variable& part : stored_of(variable)) {
    const Shape& stored = shape_in(checkpoint, part, call);
    if (stored != part.shape) {
      fail(ErrorCode::invalid_argument, "{}: {} has the shape {}, but the model expects {}",
           printable(checkpoint.path()), quote(part.stored_name), shape_text(stored),
           shape_text(part.shape));
    }
    inputs.emplace_back(part.stored_name);
  }
  Request request{variable.stored_name, variable.dtype, {}, variable.shard};
  if (!variable.parts.empty()) request.derived = Derived::concat(inputs, variable.dim);
  return request;
}

Selection selection_of(const Variable& variable) {
  try {
    element_count(variable.shape);
    return variable.shard ? Selection(variable.shape, *variable.shard)
                          : Selection(variable.shape, Slice{});
  } catch (const Error& error) {
    fail(error.code(), "{}: {}", quote(variable.path), error.what());
  }
}

}  // namespace

struct VarBuilder::Record {
  std::optional<Checkpoint> checkpoint;
  std::mutex mutex;
  std::vector<Variable> variables;
  std::set<std::tuple<std::string, std::string, DType, Shape, std::string>> recorded;
};

VarBuilder::VarBuilder(DType dtype) : record_(std::make_shared<Record>()), dtype_(dtype) {}

VarBuilder::VarBuilder(Checkpoint checkpoint, DType dtype) : VarBuilder(dtype) {
  record_->checkpoint = std::move(checkpoint);
}

std::string VarBuilder::path(std::string_view name) const {
  return fmt::format("{}{}{}", prefix_, prefix_.empty() || name.empty() ? "" : ".", name);
}

std::string VarBuilder::stored_name(const std::string& path) const {
  return rename_ ? (*rename_)(path) : path;
}

VarBuilder VarBuilder::pp(std::string_view part) const {
  VarBuilder deeper = *this;
  deeper.prefix_ = path(part);
  return deeper;
}

VarBuilder VarBuilder::with_dtype(DType dtype) const {
  VarBuilder other = *this;
  other.dtype_ = dtype;
  return other;
}

VarBuilder VarBuilder::renamed(Rename rename) const {
  VarBuilder other = *this;
  other.rename_ = std::make_shared<const Rename>(
      [earlier = *this, rename = std::move(rename)](const std::string& path) {
        return earlier.stored_name(rename(path));
      });
  return other;
}

bool VarBuilder::contains(std::string_view name) const {
  return !record_->checkpoint || has(*record_->checkpoint, stored_name(path(name)));
}

Tensor VarBuilder::get(std::string_view name, const Shape& shape,
                       const std::optional<Shard>& shard) const {
  return get({path(name), stored_name(path(name)), dtype_, shape, shard});
}

Tensor VarBuilder::get_fused(const std::vector<std::pair<std::string, Shape>>& parts,
                             std::int64_t dim, std::optional<Shard> shard) const {
  if (parts.empty())
    fail(ErrorCode::invalid_argument, "{}: there is nothing to fuse", quote(prefix_));
  const Shape& first = parts[0].second;
  const std::int64_t rank = std::ssize(first);
  Variable fused{.path = "",
                 .stored_name = "",
                 .dtype = dtype_,
                 .shape = first,
                 .dim = dim < 0 ? dim + rank : dim};
  Shape sections;
  for (const auto& [name, shape] : parts) {
    element_count(shape);
    const bool has_dim = fused.dim >= 0 && fused.dim < rank && std::ssize(shape) == rank;
    if (has_dim) fused.shape[fused.dim] = sections.emplace_back(shape[fused.dim]);
    if (!has_dim || fused.shape != shape) {
      fail(ErrorCode::invalid_argument,
           "{}: the shapes {} and {} cannot be fused along dimension {}", quote(path(name)),
           shape_text(first), shape_text(shape), dim);
    }
    const char* plus = fused.parts.empty() ? "" : "+";
    fused.parts.push_back({path(name), stored_name(path(name)), dtype_, shape});
    fused.path += plus + fused.parts.back().path;
    fused.stored_name += plus + fused.parts.back().stored_name;
  }
  fused.shape[fused.dim] = std::reduce(sections.begin(), sections.end());
  if (shard && shard->sections.empty() &&
      (shard->dim == fused.dim || shard->dim == fused.dim - rank)) {
    shard->sections = sections;
  }
  fused.shard = std::move(shard);
  return get(fused);
}

Tensor VarBuilder::get(const Variable& variable) const {
  const Selection selection = selection_of(variable);
  if (const std::lock_guard lock(record_->mutex);
      record_->recorded
          .emplace(variable.path, variable.stored_name, dtype_, variable.shape, selection.key())
          .second) {
    record_->variables.push_back(variable);
  }
  const std::optional<Checkpoint>& checkpoint = record_->checkpoint;
  if (!checkpoint) return Tensor::zeros(variable.stored_name, dtype_, selection.shape());
  const Request request = checked_request(*checkpoint, variable, {});
  if (request.derived) return std::move(checkpoint->get_many({&request, 1})[0]);
  return checkpoint->get(request.name, {.dtype = request.dtype, .shard = request.shard});
}

std::vector<Variable> VarBuilder::variables() const {
  const std::lock_guard lock(record_->mutex);
  return record_->variables;
}

Comparison VarBuilder::compare(const Checkpoint& checkpoint) const {
  Comparison comparison;
  std::unordered_set<std::string> used;
  std::unordered_set<std::string> parts;
  for (const Variable& whole : variables()) {
    for (const Variable& variable : stored_of(whole)) {
      const std::string& name = variable.stored_name;
      if (!used.insert(name).second) continue;
      if (const QuantisedWeight* weight = checkpoint.find_quantised(name)) {
        parts.insert(weight->parts.begin(), weight->parts.end());
      }
      if (!has(checkpoint, name)) {
        comparison.missing.push_back(name);
      } else if (shape_in(checkpoint, variable) != variable.shape) {
        comparison.wrong_shape.push_back(name);
      }
    }
  }
  for (const TensorInfo& tensor : checkpoint.tensors()) {
    if (!used.contains(tensor.name) && !parts.contains(tensor.name))
      comparison.unused.push_back(tensor.name);
  }
  return comparison;
}

std::vector<Tensor> VarBuilder::fetch(const Checkpoint& checkpoint,
                                      const BatchOptions& options) const {
  std::vector<Request> requests;
  for (const Variable& variable : variables()) {
    requests.push_back(checked_request(checkpoint, variable, options.call));
  }
  return checkpoint.get_many(requests, options);
}

}  // namespace tensord
