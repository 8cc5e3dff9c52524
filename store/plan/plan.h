#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "store/format/index.h"
#include "store/plan/formula.h"
#include "store/tensor/selection.h"
#include "tensord/request.h"

namespace tensord {

/// A slice or a shard, as it was asked for and as it applies to one tensor.
struct Cut {
  Slice slice;
  std::optional<Shard> shard;
  Selection selection;
};

/// What a plan knows of a derived tensor.
struct Derivation {
  Request request;
  Shape shape;
  /// Whether the caller only gave a name: of a quantised weight, or of a tensor in chunks.
  bool is_named = false;
  /// Null if the plan's entry and cut say it all. The rest is about the formula.
  Formula::Ptr formula{};
  std::string key{};
  std::vector<std::uint32_t> files{};
  /// Whether all its inputs are stored alike, and cast only once.
  bool is_of_one_dtype = false;
  /// Whether it leaves out some elements of its inputs, as one rank's shard does.
  bool is_partial = false;
};

/// One result, checked against the index: which elements of which entries, in what dtype.
struct Plan {
  /// Of a formula, the first input.
  const Entry* entry = nullptr;
  /// The entry's number or, for an alias, that of its original.
  std::uint32_t number = 0;
  DType dtype = DType::f32;
  std::int64_t elements = 0;
  /// Null for the whole tensor.
  std::shared_ptr<const Cut> cut{};
  std::shared_ptr<const Derivation> derivation{};

  const std::string& name() const { return derivation ? derivation->request.name : entry->name; }
  const Shape& shape() const {
    return derivation ? derivation->shape : cut ? cut->selection.shape() : entry->shape;
  }
  const Formula* formula() const { return derivation ? derivation->formula.get() : nullptr; }
  std::span<const std::uint32_t> files() const {
    return formula() != nullptr ? std::span(derivation->files) : std::span(&entry->file, 1);
  }
  bool is_partial() const { return cut || (derivation && derivation->is_partial); }
  /// Whether it was asked for by name: all of it, or a slice that is no shard.
  bool is_whole() const;
  bool is_slice() const;
  std::uint64_t bytes() const { return byte_size(dtype, elements); }

  /// Where the elements start in the whole tensor, if they are consecutive there.
  std::optional<std::int64_t> flat_start() const {
    if (formula() != nullptr) return std::nullopt;
    return cut ? cut->selection.flat_start() : 0;
  }

  /// The byte in the entry's file at which the result lies exactly as it is wanted, if it does.
  std::optional<std::uint64_t> verbatim_offset() const;
};

/// The elements [first, first + count) of a result. They make whole blocks of its dtype.
struct Part {
  const Plan* plan = nullptr;
  std::int64_t first = 0;
  std::int64_t count = 0;
  /// Where they go, in bytes from the start of a destination that several parts share.
  std::uint64_t offset = 0;
};

using Parts = std::span<const Part>;

/// How the caller of a request will go on, which decides what is read and built ahead.
enum class Use {
  /// All that it wants is in this request.
  batch,
  /// This is one whole tensor, and others are likely to be asked for one by one.
  run,
  /// It wants this alone.
  lookup,
};

/// The number of the tensor that a run has got to, if the request is one of a run.
inline std::optional<std::uint32_t> run_position(Use use, const Plan& plan) {
  return use == Use::run ? std::optional(plan.number) : std::nullopt;
}

/// Whether tensors can be cast to it.
bool is_target(DType dtype);

/// Throws unless the entry can be had as `dtype`.
void check_cast(const Entry& entry, DType dtype);

/// What a slice or a shard takes of `shape`, if either is asked for.
std::optional<Selection> selection_of(const Shape& shape, const Slice& slice,
                                      const std::optional<Shard>& shard);

Plan make_plan(const Index& index, const Request& request);

/// A request that gives this plan.
Request request_for(const Plan& plan);

bool passes(const Filter& filter, const std::string& name);

/// A plan for each tensor that `filter` lets through, in the order of the index.
std::vector<Plan> make_plans(const Index& index, const Filter& filter);

/// Each of `plans` as one part.
std::vector<Part> whole_parts(const std::vector<Plan>& plans);

/// The whole of entry `number`, cast to `dtype` if it is floating or quantised, and if it can be.
Plan whole_plan(const Index& index, std::uint32_t number, std::optional<DType> dtype);

/// `plan` in the stored dtype, if that takes fewer bytes and convert() can finish the job.
Plan narrowed(Plan plan);

}  // namespace tensord
