// The two ways to choose the tensors of a batch: by name, or by pattern.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "tensord/derived.h"
#include "tensord/dtype.h"
#include "tensord/slice.h"

namespace tensord {

/// One tensor: a stored one by name, or a derived one.
struct Request {
  std::string name{};
  /// f32, f16 or bf16. By default, the stored dtype.
  std::optional<DType> dtype{};
  /// At most one of these two.
  Slice slice{};
  std::optional<Shard> shard{};
  /// If set, the fields above apply to its outcome, and `name` only labels the result.
  std::optional<Derived> derived{};
  /// Whether a cast applies a quantised weight's scales. If not, it casts what is stored.
  bool scaled = true;
};

struct ShardRule {
  std::string glob;
  Shard shard;
};

/// Many tensors, by pattern. Globs are the shell's, and `*` matches dots too.
struct Filter {
  /// What floating and quantised tensors are cast to. By default they keep the stored dtype.
  std::optional<DType> dtype{};
  /// A tensor must match one of these, if there are any, and none of `exclude`.
  std::vector<std::string> include{};
  std::vector<std::string> exclude{};
  /// The first rule that matches a tensor shards it. Other tensors come whole.
  std::vector<ShardRule> shards{};
  /// Casts integers and bools too.
  bool cast_integers = false;
  /// Leaves out the helper nodes of an ONNX export: names that start with "/" or contain
  /// "Constant" or "Unsqueeze".
  bool drop_onnx_helpers = false;
  /// With a `dtype`, each quantised weight takes the place of its codes, scales and zeros.
  bool scaled = true;
};

}  // namespace tensord
