#include "server/upstream/remote_index.h"

#include <algorithm>
#include <unordered_map>

#include "store/format/quantised/schemes.h"
#include "store/format/quantised/settings.h"

namespace tensord {
namespace {

using Recipe = v1::ListTensorsReply::Recipe;

std::shared_ptr<const QuantisationSettings> settings_of(const Recipe& recipe) {
  const auto sizes = [](const auto& all) {
    std::vector<std::int64_t> positive(all.begin(), all.end());
    std::erase_if(positive, [](std::int64_t size) { return size < 1; });
    return positive;
  };
  auto settings = std::make_shared<QuantisationSettings>();
  settings->method = recipe.method();
  settings->has_lowered_zeros = recipe.has_lowered_zeros();
  settings->bits = sizes(recipe.bits());
  settings->block_rows = sizes(recipe.block_rows());
  settings->block_columns = sizes(recipe.block_columns());
  return settings;
}

/// It has an encoding if this daemon comes to the same weight as the origin, which may be newer.
Weight weight_of(const Index& index, const QuantisedWeight& listed, const Recipe& recipe) {
  Weight weight{.entry = {.name = listed.name, .shape = listed.shape},
                .shape = listed.shape,
                .scheme = listed.scheme,
                .refusal = listed.refusal};
  for (const std::string& part : listed.parts) weight.parts.push_back(index.number_of(part));
  if (!listed.refusal.empty()) return weight;
  auto own = rebuild_weight(index, weight.parts, settings_of(recipe), recipe.note());
  const bool is_same = own && own->encoding && own->entry.name == listed.name &&
                       own->shape == listed.shape && own->parts == weight.parts;
  return is_same ? std::move(*own) : std::move(weight);
}

}  // namespace

Index index_of(const std::string& format, const Listing& listing,
               const std::map<std::string, std::string>& metadata) {
  const auto unit = std::make_shared<const Affine>();
  Contents contents;
  std::vector<std::uint32_t> originals;
  std::unordered_map<std::string_view, std::uint32_t> numbers;
  contents.entries.reserve(listing.tensors.size());
  for (const TensorInfo& tensor : listing.tensors) {
    poll_sometimes();
    const std::uint32_t number = contents.entries.size();
    numbers.emplace(tensor.name, number);
    originals.push_back(tensor.alias_of.empty() ? number : numbers.at(tensor.alias_of));
    // The origin applies a PyTorch tensor's scales. Here it matters only that it has some.
    const DTypeInfo& type = info(tensor.dtype);
    const bool has_scales = type.kind == DTypeKind::quantised && type.block_length == 1;
    contents.entries.push_back({.name = tensor.name,
                                .dtype = tensor.dtype,
                                .shape = tensor.shape,
                                .offset = number,
                                .affine = has_scales ? unit : nullptr});
  }
  for (const auto& [name, reason] : listing.skipped) contents.skipped.push_back({name, reason});
  contents.metadata = metadata;
  Index index(format, std::move(contents), std::move(originals));
  std::vector<Weight> weights;
  for (std::size_t i = 0; i < listing.quantised.size(); ++i) {
    poll_sometimes();
    if (listing.quantised[i].parts.empty()) continue;
    weights.push_back(weight_of(index, listing.quantised[i], listing.recipes[i]));
  }
  index.set_weights(std::move(weights));
  return index;
}

}  // namespace tensord
