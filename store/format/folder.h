// Chooses the file to open when a caller names a model's folder.
#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "store/format/file_name.h"

namespace tensord {

inline constexpr std::uint64_t kMaxConfigBytes = 16 << 20;

struct Folder {
  Names files;
  Sniff is_checkpoint{};
  /// The text of its config.json, or nothing.
  std::string config{};
  /// Its subfolders for whose files' names `wanted` holds. Called only to explain a refusal.
  std::function<Names(const std::function<bool(const Names& files)>& wanted)> subfolders{};
};

/// The file that the library which wrote the folder would load, given `variant` if that is not
/// empty. Throws if there is none, or if the choice is ambiguous.
std::string choose_main_file(const Folder& folder, const std::string& variant);

}  // namespace tensord
