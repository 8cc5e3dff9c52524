#pragma once

#include <cstddef>
#include <map>
#include <string>
#include <string_view>

#include "tensord/checkpoint.h"

namespace tensord {

/// A whole checkpoint as f32 tensors by name, integers and bools included.
///
/// Each one that is constructed is a fresh map over the same shared memory: taking from it, or
/// writing to its tensors, affects no other.
class TENSORD_API WeightMap {
 public:
  using Tensors = std::map<std::string, Tensor, std::less<>>;

  /// `filter` picks and shards the tensors. Its `dtype` and `cast_integers` are ignored.
  explicit WeightMap(const Checkpoint& checkpoint, Filter filter = {},
                     const BatchOptions& options = {});

  std::size_t size() const { return tensors_.size(); }
  bool empty() const { return tensors_.empty(); }
  bool contains(std::string_view name) const { return tensors_.contains(name); }

  /// These two throw if the tensor is not there, or no longer is.
  const Tensor& at(std::string_view name) const { return find(name)->second; }
  Tensor take(std::string_view name) { return std::move(tensors_.extract(find(name)).mapped()); }

  /// In the order of the names.
  Tensors::const_iterator begin() const { return tensors_.begin(); }
  Tensors::const_iterator end() const { return tensors_.end(); }

 private:
  Tensors::const_iterator find(std::string_view name) const;

  Tensors tensors_;
};

}  // namespace tensord
