#include "store/format/file_name.h"

#include <algorithm>
#include <initializer_list>
#include <optional>

#include "store/base/text.h"

namespace tensord {
namespace {

constexpr std::string_view kDigits = "0123456789";
constexpr std::size_t kNone = std::string_view::npos;

bool ends_with_any(std::string_view name, std::initializer_list<std::string_view> endings) {
  const std::string lower = lower_case(name);
  return std::ranges::any_of(endings, [&](auto ending) { return lower.ends_with(ending); });
}

/// A variant's index is "*.index.fp16.json".
bool is_index(const std::string& name) {
  return ends_with_any(name, {".weights.json"}) ||
         (ends_with_any(name, {".json"}) && lower_case(name).find(".index.") != kNone);
}

/// "model-", "00002", "00004" and ".bin". Keras's "model_00002.weights.h5" has no count.
struct ShardName {
  std::string_view before;
  std::string_view number;
  std::string_view count;
  std::string_view after;
};

std::optional<ShardName> parse_shard(std::string_view name) {
  for (const std::string_view marker : {"-of-", "_of_", ".weights.h5"}) {
    const std::size_t at = name.rfind(marker);
    if (at == kNone) continue;
    const std::size_t first = name.substr(0, at).find_last_not_of(kDigits) + 1;
    const std::string_view rest = name.substr(at + marker.size());
    const std::string_view count = rest.substr(0, rest.find_first_not_of(kDigits));
    const ShardName shard{name.substr(0, first), name.substr(first, at - first), count,
                          rest.substr(count.size())};
    const bool is_keras = marker.starts_with('.');
    if (is_keras ? shard.number.size() == 5 : !shard.number.empty() && !count.empty()) return shard;
  }
  return std::nullopt;
}

bool is_one(std::string_view digits) {
  return digits.ends_with('1') && digits.find_first_not_of('0') == digits.size() - 1;
}

/// A split GGUF file has no index: its first shard leads to the rest.
std::optional<std::string> first_gguf_shard(const std::string& name) {
  const auto shard = parse_shard(name);
  if (!shard || !ends_with_any(name, {".gguf"})) return std::nullopt;
  return std::string(name).replace(shard->before.size(), shard->number.size(), "00001");
}

}  // namespace

bool has_checkpoint_extension(const std::string& name) {
  return is_index(name) ||
         ends_with_any(name, {".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".h5",
                              ".hdf5", ".keras", ".npy", ".npz", ".nemo", ".onnx", ".pt2"});
}

bool has_foreign_extension(const std::string& name) {
  return ends_with_any(name, {".rten", ".tflite", ".index", "saved_model.pb"});
}

bool is_training_state(const std::string& name) {
  // transformers, accelerate and DeepSpeed put a rank's number before or after these.
  std::string stem = name.substr(0, name.find('.'));
  stem.erase(stem.find_last_not_of("_-0123456789") + 1);
  if (stem.starts_with("rank")) stem.erase(0, stem.rfind('-') + 1);
  const std::initializer_list<std::string_view> stems = {
      "optimizer", "scheduler",     "scaler",        "rng_state",        "random_states",
      "sampler",   "training_args", "dl_state_dict", "custom_checkpoint"};
  return std::ranges::find(stems, stem) != stems.end() || stem.ends_with("_optim_states");
}

bool is_distributed_data(const std::string& name) { return ends_with_any(name, {".distcp"}); }

bool is_pipeline_index(const std::string& name) {
  return name == "model_index.json" || name == "modular_model_index.json";
}

bool leaves_folder(const std::string& path) {
  return path.starts_with('/') || ("/" + path + "/").find("/../") != std::string::npos;
}

bool is_shard(const std::string& name) { return parse_shard(name).has_value(); }

bool is_partial(const std::string& name) {
  const auto shard = parse_shard(name);
  return shard && !(is_one(shard->number) && is_one(shard->count)) &&
         first_gguf_shard(name) != name;
}

Names main_files(Names names, const Sniff& is_checkpoint) {
  const bool is_distributed = std::ranges::any_of(names, is_distributed_data) &&
                              std::ranges::find(names, kDistributedIndex) != names.end();
  std::erase_if(names, [](const std::string& name) {
    return is_distributed_data(name) || name.starts_with('.') || is_training_state(name) ||
           (ends_with_any(name, {".json"}) && !is_index(name));
  });
  std::ranges::sort(names);
  const bool has_index = std::ranges::any_of(names, is_index);
  Names found;
  if (is_distributed) found.emplace_back(kDistributedIndex);
  std::ranges::copy_if(names, std::back_inserter(found), [&](const std::string& name) {
    const auto first = first_gguf_shard(name);
    const bool is_led_to = first ? first != name && std::ranges::binary_search(names, *first)
                                 : has_index && is_shard(name);
    return !is_led_to && is_checkpoint(name);
  });
  return found;
}

Names other_split(const std::string& wanted, const Names& names) {
  const auto own = parse_shard(wanted);
  if (!own) return {};
  const std::string whole =
      std::string(own->before.substr(0, own->before.size() - 1)).append(own->after);
  Names found;
  for (const std::string& name : names) {
    const auto shard = parse_shard(name);
    const bool is_related = shard && shard->before == own->before && shard->after == own->after;
    if (is_related && shard->count == own->count) return {};
    if (is_related || name == whole) found.push_back(name);
  }
  return found;
}

std::string quote_some(Names names) {
  constexpr std::size_t kShown = 12;
  std::ranges::sort(names);
  std::string list;
  for (std::size_t i = 0; i < std::min(names.size(), kShown); ++i) {
    list += (i > 0 ? ", " : "") + quote(names[i]);
  }
  return names.size() > kShown ? list + ", ..." : list;
}

}  // namespace tensord
