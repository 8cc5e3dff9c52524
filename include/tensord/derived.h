#pragma once

#include <cstdint>
#include <string>
#include <variant>
#include <vector>

#include "tensord/dtype.h"
#include "tensord/slice.h"

namespace tensord {

/// Says how to make one tensor of stored ones. The daemon builds it once, for all who ask:
///
///     auto qkv = Derived::concat({Derived("q.weight"), Derived("k.weight"), Derived("v.weight")});
///     Tensor fused = checkpoint.get(qkv, {.dtype = DType::f32});
///
/// Each operation means what it means in NumPy, and a negative dimension counts from the last.
/// Nothing is checked until the tensor is asked for.
class TENSORD_API Derived {
 public:
  struct Stored {
    std::string name;
  };
  /// Concatenates the last `inputs` tensors or, with `stacks`, joins them along a new dimension.
  struct Join {
    std::int64_t inputs;
    std::int64_t dim;
    bool stacks;
  };
  struct Transpose {
    std::int64_t first;
    std::int64_t second;
  };
  struct Permute {
    std::vector<std::int64_t> dims;
  };
  struct Reshape {
    Shape shape;
  };
  /// A step takes its inputs from the top of a stack of tensors, and leaves its outcome there.
  using Step = std::variant<Stored, Join, Slice, Transpose, Permute, Reshape, DType>;

  /// The stored tensor of that name.
  explicit Derived(std::string name) : steps_{Stored{std::move(name)}} {}
  explicit Derived(std::vector<Step> steps) : steps_(std::move(steps)) {}

  /// The inputs need one dtype, unless the outcome is cast.
  static Derived concat(const std::vector<Derived>& inputs, std::int64_t dim = 0);
  static Derived stack(const std::vector<Derived>& inputs, std::int64_t dim = 0);

  Derived slice(Slice slice) const { return then(std::move(slice)); }
  Derived transpose(std::int64_t first = -2, std::int64_t second = -1) const {
    return then(Transpose{first, second});
  }
  Derived permute(std::vector<std::int64_t> dims) const { return then(Permute{std::move(dims)}); }
  /// One size may be -1, for whatever is left.
  Derived reshape(Shape shape) const { return then(Reshape{std::move(shape)}); }
  /// To f32, f16 or bf16. Each cast rounds.
  Derived cast(DType dtype) const { return then(dtype); }

  const std::vector<Step>& steps() const { return steps_; }

 private:
  Derived then(Step step) const;

  std::vector<Step> steps_;
};

}  // namespace tensord
