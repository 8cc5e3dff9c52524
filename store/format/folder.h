// Chooses the file to open when a caller names a model's folder.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "store/format/file_name.h"

namespace tensord {

inline constexpr std::uint64_t kMaxConfigBytes = 16 << 20;

struct Folder {
  Names files;
  Sniff is_checkpoint{};
  /// The text of its config.json, or nothing.
  std::string config{};
  /// Its subfolders for whose files' names `wanted` holds. Called only for a pipeline, or to
  /// explain a refusal.
  std::function<Names(const std::function<bool(const Names& files)>& wanted)> subfolders{};
};

/// The file that the library which wrote the folder would load, given `variant` if that is not
/// empty. Throws if there is none, or if the choice is ambiguous.
std::string choose_main_file(const Folder& folder, const std::string& variant);

/// What a pipeline has in one of its subfolders. A tokeniser or a scheduler has neither of these.
struct Component {
  std::string main_file{};
  /// Why there is none, if there should be.
  std::string absence{};

  bool operator==(const Component&) const = default;
};

/// As diffusers has it, a component that lacks `variant` gives its usual weights. `folder` is
/// nothing if it is missing.
Component choose_component(const std::optional<Folder>& folder, const std::string& variant);

}  // namespace tensord
