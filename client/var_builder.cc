#include "tensord/var_builder.h"

#include <mutex>
#include <set>
#include <unordered_set>

#include "store/base/fail.h"
#include "store/base/text.h"
#include "store/tensor/selection.h"

namespace tensord {
namespace {

/// The request for `variable`, once its shape is known to be right.
Request checked_request(const Checkpoint& checkpoint, const Variable& variable,
                        const CallOptions& call) {
  const Shape& stored = checkpoint.info(variable.stored_name, call).shape;
  if (stored != variable.shape) {
    fail(ErrorCode::invalid_argument, "{}: {} has the shape {}, but the model expects {}",
         printable(checkpoint.path()), quote(variable.stored_name), shape_text(stored),
         shape_text(variable.shape));
  }
  return {variable.stored_name, variable.dtype, {}, variable.shard};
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
  return !record_->checkpoint || record_->checkpoint->contains(stored_name(path(name)));
}

Tensor VarBuilder::get(std::string_view name, const Shape& shape,
                       const std::optional<Shard>& shard) const {
  const Variable variable{path(name), stored_name(path(name)), dtype_, shape, shard};
  const Selection selection = selection_of(variable);
  if (const std::lock_guard lock(record_->mutex);
      record_->recorded.emplace(variable.path, variable.stored_name, dtype_, shape, selection.key())
          .second) {
    record_->variables.push_back(variable);
  }
  const std::optional<Checkpoint>& checkpoint = record_->checkpoint;
  if (!checkpoint) return Tensor::zeros(variable.stored_name, dtype_, selection.shape());
  const Request request = checked_request(*checkpoint, variable, {});
  return checkpoint->get(request.name, {.dtype = request.dtype, .shard = request.shard});
}

std::vector<Variable> VarBuilder::variables() const {
  const std::lock_guard lock(record_->mutex);
  return record_->variables;
}

Comparison VarBuilder::compare(const Checkpoint& checkpoint) const {
  Comparison comparison;
  std::unordered_set<std::string> used;
  for (const Variable& variable : variables()) {
    const std::string& name = variable.stored_name;
    if (!used.insert(name).second) continue;
    if (!checkpoint.contains(name)) {
      comparison.missing.push_back(name);
    } else if (checkpoint.info(name).shape != variable.shape) {
      comparison.wrong_shape.push_back(name);
    }
  }
  for (const TensorInfo& tensor : checkpoint.tensors()) {
    if (!used.contains(tensor.name)) comparison.unused.push_back(tensor.name);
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
