#pragma once

#include <concepts>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "tensord/checkpoint.h"

namespace tensord {

/// A tensor that a model asked a VarBuilder for.
struct Variable {
  std::string path;
  /// `path` after the rename rules: what the checkpoint calls it.
  std::string stored_name;
  DType dtype = DType::f32;
  /// Of the whole tensor, also if a shard was asked for.
  Shape shape{};
  std::optional<Shard> shard{};
  /// Of a fused matrix, the variables that it is made of, and along which dimension. Its own path
  /// and stored name are theirs, joined by "+".
  std::vector<Variable> parts{};
  std::int64_t dim = 0;
};

/// How a model's variables and a checkpoint's tensors differ, by their stored names.
struct Comparison {
  std::vector<std::string> missing;
  std::vector<std::string> unused;
  std::vector<std::string> wrong_shape;
};

/// Hands a model its weights by path, so that the code that builds it reads like the model:
///
///     auto attention = vb / "model" / "layers" / 0 / "self_attn";
///     Tensor q = attention.get("q_proj.weight", {576, 576});
///
/// A builder is a cheap value. All that derive from one share its record of variables, and may be
/// used from any thread.
class TENSORD_API VarBuilder {
 public:
  using Rename = std::function<std::string(const std::string& path)>;

  explicit VarBuilder(Checkpoint checkpoint, DType dtype = DType::f32);

  /// A builder with no checkpoint, which hands out zeros.
  explicit VarBuilder(DType dtype = DType::f32);

  /// This builder with one more part in its prefix ("push prefix").
  VarBuilder pp(std::string_view part) const;
  VarBuilder pp(std::integral auto index) const { return pp(std::to_string(index)); }
  VarBuilder operator/(std::string_view part) const { return pp(part); }
  VarBuilder operator/(std::integral auto index) const { return pp(index); }

  VarBuilder with_dtype(DType dtype) const;

  /// This builder, looking each whole path up as rename(path). Earlier rules apply after it.
  VarBuilder renamed(Rename rename) const;

  const std::string& prefix() const { return prefix_; }
  DType dtype() const { return dtype_; }

  /// With no checkpoint, every name is there.
  bool contains(std::string_view name) const;

  /// Throws, with both shapes, unless the whole tensor has `shape`.
  Tensor get(std::string_view name, const Shape& shape,
             const std::optional<Shard>& shard = std::nullopt) const;

  /// Several tensors, each with its shape, concatenated along `dim`:
  ///
  ///     mlp.get_fused({{"gate_proj.weight", {1536, 576}}, {"up_proj.weight", {1536, 576}}});
  ///
  /// A shard along `dim` that names no sections takes its share of each.
  Tensor get_fused(const std::vector<std::pair<std::string, Shape>>& parts, std::int64_t dim = 0,
                   std::optional<Shard> shard = std::nullopt) const;

  /// What has been asked for, found or not, each once and in order.
  std::vector<Variable> variables() const;

  Comparison compare(const Checkpoint& checkpoint) const;

  /// A tensor for each of variables(), in one round trip. Shapes are checked as in get.
  std::vector<Tensor> fetch(const Checkpoint& checkpoint, const BatchOptions& options = {}) const;

 private:
  struct Record;

  Tensor get(const Variable& variable) const;
  std::string path(std::string_view name) const;
  std::string stored_name(const std::string& path) const;

  std::shared_ptr<Record> record_;
  std::shared_ptr<const Rename> rename_;
  std::string prefix_;
  DType dtype_;
};

}  // namespace tensord
