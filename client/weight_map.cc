#include "tensord/weight_map.h"

#include "store/base/fail.h"
#include "store/base/suggest.h"
#include "store/base/text.h"

namespace tensord {

WeightMap::WeightMap(const Checkpoint& checkpoint, Filter filter, const BatchOptions& options) {
  filter.dtype = DType::f32;
  filter.cast_integers = true;
  for (Tensor& tensor : checkpoint.load(filter, options)) {
    std::string name = tensor.name();
    tensors_.emplace_hint(tensors_.end(), std::move(name), std::move(tensor));
  }
}

WeightMap::Tensors::const_iterator WeightMap::find(std::string_view name) const {
  if (const auto found = tensors_.find(name); found != tensors_.end()) return found;
  Suggestions nearest(name);
  for (const auto& [other, tensor] : tensors_) nearest.consider(other);
  fail(ErrorCode::tensor_not_found, "the map has no {}: it never did, or that was taken. {}",
       quote(name), empty() ? "It is empty." : "The nearest names: " + nearest.text());
}

}  // namespace tensord
