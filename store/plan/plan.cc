#include "store/plan/plan.h"

#include <algorithm>

#include "store/base/fail.h"
#include "store/base/text.h"
#include "store/plan/derive.h"
#include "store/tensor/convert.h"

namespace tensord {
namespace {

bool can_cast(const Entry& entry, DType dtype) {
  return can_convert(entry.dtype, dtype) || (entry.affine && is_target(dtype));
}

Plan plan_entry(const Index& index, std::uint32_t number, std::optional<DType> dtype,
                const Slice& slice, const std::optional<Shard>& shard) {
  poll_sometimes();
  const Entry& entry = index[number];
  if (entry.assembly)
    return plan_named(index, {entry.name, dtype, slice, shard, {}, /*scaled=*/false});
  Plan plan{&entry, index.original(number), dtype.value_or(entry.dtype)};
  try {
    check_cast(entry, plan.dtype);
    if (auto selection = selection_of(entry.shape, slice, shard)) {
      if (!selection->keeps_blocks(info(plan.dtype).block_length)) {
        fail(ErrorCode::invalid_argument,
             "the slice cuts through {}'s blocks of {}. Align it, or ask for f32, f16 or bf16.",
             to_string(plan.dtype), info(plan.dtype).block_length);
      }
      if (selection->shape() != entry.shape) {
        plan.cut = std::make_shared<const Cut>(Cut{slice, shard, std::move(*selection)});
      }
    }
  } catch (const Error& error) {
    fail(error.code(), "{}: {}", quote(entry.name), error.what());
  }
  plan.elements = element_count(plan.shape());
  return plan;
}

Derived without_casts(const Derived& derived) {
  std::vector<Derived::Step> steps = derived.steps();
  std::erase_if(steps, [](const auto& step) { return std::holds_alternative<DType>(step); });
  return Derived(std::move(steps));
}

/// A request can ask for a thousand million of these.
bool polled_match(const std::string& glob, const std::string& name) {
  poll_sometimes();
  return matches(glob, name);
}

bool is_onnx_helper(const std::string& name) {
  return name.starts_with('/') || name.find("Constant") != std::string::npos ||
         name.find("Unsqueeze") != std::string::npos;
}

}  // namespace

std::optional<std::uint64_t> Plan::verbatim_offset() const {
  if (dtype != entry->dtype || !flat_start() || entry->unpacker || !entry->strides.empty() ||
      entry->big_endian || entry->negate || entry->conjugate) {
    return std::nullopt;
  }
  return entry->offset + byte_size(dtype, *flat_start());
}

bool Plan::is_whole() const {
  if (!derivation) return !cut;
  return derivation->is_named && derivation->request.slice.empty() && !derivation->request.shard;
}

bool Plan::is_slice() const {
  if (!derivation) return cut && !cut->shard;
  return derivation->is_named && !derivation->request.slice.empty();
}

bool is_target(DType dtype) {
  return dtype == DType::f32 || dtype == DType::f16 || dtype == DType::bf16;
}

void check_cast(const Entry& entry, DType dtype) {
  if (can_cast(entry, dtype)) return;
  if (!is_target(dtype)) {
    fail(ErrorCode::invalid_argument, "ask for f32, f16, bf16 or the stored {}, not for {}",
         to_string(entry.dtype), to_string(dtype));
  }
  fail(ErrorCode::unsupported, "{} cannot be decoded to {}. It can be had as stored.",
       to_string(entry.dtype), to_string(dtype));
}

std::optional<Selection> selection_of(const Shape& shape, const Slice& slice,
                                      const std::optional<Shard>& shard) {
  if (shard && !slice.empty()) {
    fail(ErrorCode::invalid_argument, "ask for a slice or for a shard, not both");
  }
  if (shard) return Selection(shape, *shard);
  return slice.empty() ? std::nullopt : std::optional(Selection(shape, slice));
}

Request request_for(const Plan& plan) {
  Request request{.name = plan.entry->name, .scaled = false};
  if (plan.formula() != nullptr) {
    request = plan.derivation->request;
    // A narrowed plan may be in a dtype that nothing can be cast back to.
    if (plan.derivation->is_of_one_dtype) request.derived = without_casts(*request.derived);
  } else if (plan.cut) {
    request.slice = plan.cut->slice;
    request.shard = plan.cut->shard;
  }
  request.dtype = plan.dtype;
  return request;
}

Plan make_plan(const Index& index, const Request& request) {
  if (request.derived) return derive(index, request);
  if (request.scaled && request.dtype && is_target(*request.dtype) &&
      weight_for(index, request.name) != nullptr) {
    return plan_named(index, request);
  }
  return plan_entry(index, index.number_of(request.name), request.dtype, request.slice,
                    request.shard);
}

bool passes(const Filter& filter, const std::string& name) {
  const auto hit = [&](const std::string& glob) { return polled_match(glob, name); };
  return (filter.include.empty() || std::ranges::any_of(filter.include, hit)) &&
         std::ranges::none_of(filter.exclude, hit) &&
         !(filter.drop_onnx_helpers && is_onnx_helper(name));
}

std::vector<Plan> make_plans(const Index& index, const Filter& filter) {
  if (filter.dtype && !is_target(*filter.dtype)) {
    fail(ErrorCode::invalid_argument, "a batch can be cast to f32, f16 or bf16, not to {}",
         to_string(*filter.dtype));
  }
  std::vector<Plan> plans;
  if (filter.include.empty()) plans.reserve(index.size());
  for (std::uint32_t number = 0; number < index.size(); ++number) {
    const Entry& entry = index[number];
    const Weight* weight = filter.dtype && filter.scaled ? index.weight_with_part(number) : nullptr;
    const bool is_codes = weight != nullptr && weight->parts[0] == number;
    const std::string& name = is_codes ? weight->entry.name : entry.name;
    if (!passes(filter, name)) continue;
    // Scales come only if they are asked for without their weight.
    if (weight != nullptr && !is_codes &&
        (filter.include.empty() || passes(filter, weight->entry.name))) {
      continue;
    }
    const auto rule = std::ranges::find_if(
        filter.shards, [&](const ShardRule& r) { return polled_match(r.glob, name); });
    const auto shard = rule == filter.shards.end() ? std::nullopt : std::optional(rule->shard);
    const bool cast = filter.cast_integers || is_weight(entry.dtype);
    plans.push_back(is_codes
                        ? make_plan(index, {name, filter.dtype, {}, shard})
                        : plan_entry(index, number, cast ? filter.dtype : std::nullopt, {}, shard));
  }
  return plans;
}

std::vector<Part> whole_parts(const std::vector<Plan>& plans) {
  std::vector<Part> parts;
  parts.reserve(plans.size());
  for (const Plan& plan : plans) parts.push_back({&plan, 0, plan.elements});
  return parts;
}

Plan whole_plan(const Index& index, std::uint32_t number, std::optional<DType> dtype) {
  const bool cast = dtype && is_weight(index[number].dtype) && can_cast(index[number], *dtype);
  return plan_entry(index, number, cast ? dtype : std::nullopt, {}, std::nullopt);
}

Plan narrowed(Plan plan) {
  const DType stored = plan.entry->dtype;
  const std::int64_t block = info(stored).block_length;
  const bool can_stay = plan.formula() != nullptr
                            ? plan.derivation->is_of_one_dtype && block == 1
                            : !plan.cut || plan.cut->selection.keeps_blocks(block);
  if (can_convert(stored, plan.dtype) && can_stay &&
      byte_size(stored, plan.elements) < plan.bytes()) {
    plan.dtype = stored;
  }
  return plan;
}

}  // namespace tensord
