#include "store/format/folder.h"

#include <simdjson.h>

#include <algorithm>
#include <array>
#include <optional>
#include <set>

#include "store/base/fail.h"
#include "store/base/text.h"
#include "store/format/foreign.h"

namespace tensord {
namespace {

enum class Library : std::uint8_t { transformers, diffusers, keras, peft };

/// A name that a library looks for. A variant goes between its halves, after a dot.
struct Standard {
  Library library;
  std::string_view before;
  std::string_view after;
};

// Most preferred first. transformers takes a single file before an index, and diffusers after.
constexpr auto kStandards = std::to_array<Standard>({
    {Library::transformers, "model", ".safetensors"},
    {Library::transformers, "model.safetensors.index", ".json"},
    {Library::diffusers, "diffusion_pytorch_model.safetensors.index", ".json"},
    {Library::diffusers, "diffusion_pytorch_model.safetensors", ".index.json"},  // Older variants.
    {Library::diffusers, "diffusion_pytorch_model", ".safetensors"},
    {Library::transformers, "pytorch_model", ".bin"},
    {Library::transformers, "pytorch_model.bin.index", ".json"},
    {Library::diffusers, "diffusion_pytorch_model.bin.index", ".json"},
    {Library::diffusers, "diffusion_pytorch_model.bin", ".index.json"},
    {Library::diffusers, "diffusion_pytorch_model", ".bin"},
    {Library::transformers, "tf_model", ".h5"},
    {Library::transformers, "tf_model.h5.index", ".json"},
    {Library::keras, "model.weights", ".h5"},
    {Library::keras, "model.weights", ".json"},
    {Library::keras, "model.weights", ".npz"},
    {Library::peft, "adapter_model", ".safetensors"},
    {Library::peft, "adapter_model", ".bin"},
});

bool has(const Names& names, std::string_view name) {
  return std::ranges::find(names, name) != names.end();
}

/// The text under a top-level key of config.json, or nothing.
std::string setting(const Folder& folder, std::string_view key) {
  if (folder.config.find(key) == std::string::npos) return {};
  const simdjson::padded_string text(trim(folder.config));
  simdjson::ondemand::parser parser;
  simdjson::ondemand::document document;
  std::string_view value;
  if (parser.iterate(text).get(document) || document[key].get(value)) return {};
  return std::string(value);
}

/// "fp16" for "model.fp16.safetensors". Empty for any file that is no variant's main file.
std::string variant_of(const std::string& name) {
  for (const auto& [library, before, after] : kStandards) {
    if (library != Library::keras && name.size() > before.size() + after.size() + 1 &&
        name.starts_with(before) && name[before.size()] == '.' && name.ends_with(after) &&
        !is_shard(name)) {
      return name.substr(before.size() + 1, name.size() - before.size() - after.size() - 1);
    }
  }
  return {};
}

Names variants_in(const Names& files) {
  std::set<std::string> variants;
  for (const std::string& name : files) variants.insert(variant_of(name));
  variants.erase("");
  return {variants.begin(), variants.end()};
}

std::optional<std::string> find_standard(const Folder& folder, const std::string& variant) {
  auto standards = kStandards;
  const auto prefer = [&](Library library) {
    std::stable_partition(standards.begin(), standards.end(),
                          [&](const auto& s) { return s.library == library; });
  };
  if (!setting(folder, "_diffusers_version").empty()) prefer(Library::diffusers);
  // Beside a model's config.json, an adapter is an addition to that model and does not replace it.
  const bool is_adapter =
      has(folder.files, "adapter_config.json") && !has(folder.files, "config.json");
  if (is_adapter) prefer(Library::peft);
  for (const auto& [library, before, after] : standards) {
    if (library == Library::peft && !is_adapter && variant.empty()) continue;
    const auto wanted = fmt::format("{}{}{}{}", before, variant.empty() ? "" : ".", variant, after);
    if (has(folder.files, wanted)) return wanted;
    for (const std::string& name : folder.files) {
      if (lower_case(name) == wanted) return name;
    }
  }
  return std::nullopt;
}

/// What to say of a folder that is one checkpoint, in a form that is not served. Else empty.
std::string_view describe_unserved(const Names& files) {
  if (std::ranges::any_of(files, is_distributed_data) && !has(files, kDistributedIndex)) {
    return "it is a distributed checkpoint that lacks its .metadata. Did the save fail, or did a "
           "copy leave out that hidden file?";
  }
  if (has(files, "archive_format")) {
    return "it is an unzipped .pt2 archive. Use the file that it was unzipped from.";
  }
  const bool is_unzipped =
      has(files, "data.pkl") && (has(files, "version") || has(files, "byteorder"));
  return is_unzipped ? kUnzippedCheckpoint : "";
}

bool has_model(const Names& files) {
  return !main_files(files, has_checkpoint_extension).empty() || !describe_unserved(files).empty();
}

[[noreturn]] void refuse_variant(const std::string& variant, const Names& files) {
  const Names variants = variants_in(files);
  fail(ErrorCode::invalid_argument, "the folder has no variant {}. Its variants: {}",
       quote(variant), variants.empty() ? "none" : quote_some(variants));
}

std::optional<std::string> find_pipeline(const Folder& folder, const std::string& variant) {
  Names indexes = folder.files;
  std::erase_if(indexes, std::not_fn(is_pipeline_index));
  if (indexes.empty()) return std::nullopt;
  Names inside;
  const Names components = folder.subfolders([&](const Names& files) {
    inside.insert(inside.end(), files.begin(), files.end());
    return has_model(files);
  });
  if (components.empty()) return std::nullopt;
  if (!variant.empty() && !has(variants_in(inside), variant)) refuse_variant(variant, inside);
  return std::ranges::min(indexes);
}

/// For a folder in which no file is a checkpoint, the file whose own error will say most.
std::string find_unreadable(const Folder& folder) {
  if (const Names models = folder.subfolders(has_model); !models.empty()) {
    fail(ErrorCode::invalid_argument,
         "the folder holds no checkpoint of its own. Name one of its subfolders: {}",
         quote_some(models));
  }
  const Names foreign = main_files(folder.files, has_foreign_extension);
  if (!foreign.empty()) return foreign[0];
  Names state = folder.files;
  std::erase_if(state, std::not_fn(is_training_state));
  fail(ErrorCode::checkpoint_not_found, "the folder holds no checkpoint{}",
       state.empty() ? "" : " of a model, only a trainer's state: " + quote_some(state));
}

/// ONNX is exported from a checkpoint, often in several precisions, and that may lie beside it.
bool is_export(const std::string& name) { return lower_case(name).ends_with(".onnx"); }

/// For a folder with no file of a standard name.
std::string find_only(const Folder& folder) {
  if (const auto what = describe_unserved(folder.files); !what.empty()) {
    fail(ErrorCode::bad_checkpoint, "{}", what);
  }
  Names found = main_files(folder.files, folder.is_checkpoint);
  // Opening a file that only has the right name gives the error that says what is wrong with it.
  if (std::ranges::all_of(found, is_export))
    found = main_files(folder.files, has_checkpoint_extension);
  if (found.empty()) return find_unreadable(folder);

  Names shards = found;
  std::erase_if(shards, std::not_fn(is_partial));
  if (!shards.empty()) {
    fail(ErrorCode::bad_checkpoint,
         "the folder holds shards, but the index or first part that joins them is missing: {}. Is "
         "the download incomplete? To read one file by itself, name it.",
         quote_some(shards));
  }
  const Names variants = variants_in(found);
  if (variants.size() > 1) {
    fail(ErrorCode::invalid_argument, "the folder holds only variants. Choose one of them: {}",
         quote_some(variants));
  }
  const auto is_other = [](const std::string& name) {
    return lower_case(name).find(".safetensors") == std::string::npos;
  };
  if (!std::ranges::all_of(found, is_other)) std::erase_if(found, is_other);
  if (!std::ranges::all_of(found, is_export)) std::erase_if(found, is_export);
  if (has(found, "model.onnx")) return "model.onnx";
  if (found.size() == 1) return found[0];
  if (std::ranges::none_of(found, [](const auto& name) { return variant_of(name).empty(); })) {
    return find_standard(folder, variants[0]).value();
  }
  fail(ErrorCode::invalid_argument, "the folder holds {} checkpoints. Name one of them: {}",
       found.size(), quote_some(found));
}

}  // namespace

std::string choose_main_file(const Folder& folder, const std::string& variant) {
  if (std::string named = setting(folder, "transformers_weights"); !named.empty()) {
    if (leaves_folder(named)) {
      fail(ErrorCode::bad_checkpoint,
           "transformers_weights in config.json is {}, which is outside the folder", quote(named));
    }
    return named;
  }
  if (auto pipeline = find_pipeline(folder, variant)) return std::move(*pipeline);
  if (auto standard = find_standard(folder, variant)) return std::move(*standard);
  if (variant.empty()) return find_only(folder);
  refuse_variant(variant, folder.files);
}

Component choose_component(const std::optional<Folder>& folder, const std::string& variant) {
  if (!folder) return {.absence = "its folder is missing"};
  if (auto wanted = find_standard(*folder, variant)) {
    if (!variant.empty()) return {std::move(*wanted)};
  } else if (!has_model(folder->files)) {
    return {.absence = has(folder->files, "config.json") ? "its folder has no weights" : ""};
  }
  return {choose_main_file(*folder, "")};
}

}  // namespace tensord
