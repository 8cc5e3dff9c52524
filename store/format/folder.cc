#include "store/format/folder.h"

#include <algorithm>
#include <array>
#include <optional>

#include "store/tensor/fail.h"
#include "store/tensor/text.h"

namespace tensord {
namespace {

// Most preferred first.
constexpr auto kStandardNames = std::to_array<std::string_view>({
    "model.safetensors",
    "model.safetensors.index.json",
    "diffusion_pytorch_model.safetensors",
    "diffusion_pytorch_model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "diffusion_pytorch_model.bin",
    "tf_model.h5",
    "tf_model.h5.index.json",
    "model.weights.h5",
    "model.weights.json",
    "model.weights.npz",
});

constexpr auto kExtensions = std::to_array<std::string_view>(
    {".safetensors", ".index.json", ".weights.json", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".h5",
     ".hdf5", ".keras", ".npy", ".npz"});

/// Models in formats that are not served.
bool has_foreign_extension(const std::string& name) {
  constexpr auto kEndings =
      std::to_array<std::string_view>({".onnx", ".rten", ".tflite", ".index", "saved_model.pb"});
  const std::string lower = lower_case(name);
  return std::ranges::any_of(kEndings, [&](auto ending) { return lower.ends_with(ending); });
}

bool is_index(std::string_view name) { return lower_case(name).ends_with(".json"); }

bool is_number(std::string_view text) {
  return !text.empty() && text.find_first_not_of("0123456789") == std::string_view::npos;
}

/// The five digits in "model-00002-of-00004.bin" or in Keras's "model_00002.weights.h5".
std::optional<std::string_view> shard_number(std::string_view name) {
  for (const std::string_view marker : {"-of-", ".weights.h5"}) {
    const std::size_t at = name.rfind(marker);
    if (at != std::string_view::npos && at > 5 && is_number(name.substr(at - 5, 5))) {
      return name.substr(at - 5, 5);
    }
  }
  return std::nullopt;
}

}  // namespace

bool has_checkpoint_extension(const std::string& name) {
  const std::string lower = lower_case(name);
  return std::ranges::any_of(kExtensions, [&](auto ending) { return lower.ends_with(ending); });
}

std::vector<std::string> main_files(std::vector<std::string> names, const Sniff& is_checkpoint) {
  std::erase_if(names, [](const std::string& name) {
    return name.starts_with('.') || name == "training_args.bin" ||
           (is_index(name) && !has_checkpoint_extension(name));
  });
  const bool has_index = std::ranges::any_of(names, is_index);
  std::erase_if(names, [&](const std::string& name) {
    const auto number = shard_number(name);
    // A split GGUF file has no index: its first part leads to the rest.
    const bool is_part =
        number && (lower_case(name).ends_with(".gguf") ? number != "00001" : has_index);
    return is_part || !is_checkpoint(name);
  });
  std::ranges::sort(names);
  return names;
}

std::string choose_main_file(const std::vector<std::string>& names, const Sniff& is_checkpoint) {
  for (const std::string_view standard : kStandardNames) {
    if (std::ranges::find(names, standard) != names.end()) return std::string(standard);
    for (const std::string& name : names) {
      if (lower_case(name) == standard) return name;
    }
  }
  std::vector<std::string> found = main_files(names, is_checkpoint);
  // Opening a file that only has the right name gives the error that says what is wrong with it.
  if (found.empty()) found = main_files(names, has_checkpoint_extension);
  if (found.empty()) {
    found = main_files(names, has_foreign_extension);
    if (found.empty()) fail(ErrorCode::checkpoint_not_found, "the folder holds no checkpoint");
    return found[0];
  }

  const auto is_other = [](const std::string& name) {
    return lower_case(name).find(".safetensors") == std::string::npos;
  };
  if (!std::ranges::all_of(found, is_other)) std::erase_if(found, is_other);
  if (found.size() == 1) {
    if (shard_number(found[0]) && !is_other(found[0]) &&
        found[0].find("00001-of-00001") == std::string::npos) {
      fail(ErrorCode::bad_checkpoint,
           "the folder holds the shard {} but no shard index. Is the download incomplete?",
           quote(found[0]));
    }
    return found[0];
  }
  constexpr std::size_t kShown = 12;
  std::string list = quote(found[0]);
  for (std::size_t i = 1; i < std::min(found.size(), kShown); ++i) list += ", " + quote(found[i]);
  fail(ErrorCode::invalid_argument, "the folder holds {} checkpoints. Name one of them: {}{}",
       found.size(), list, found.size() > kShown ? ", ..." : "");
}

}  // namespace tensord
