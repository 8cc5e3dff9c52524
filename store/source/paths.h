#pragma once

#include <filesystem>
#include <string>
#include <system_error>
#include <vector>

namespace tensord {

/// By their names alone. A folder is within itself.
bool is_within(const std::filesystem::path& path, const std::filesystem::path& folder);

/// `path` with its symlinks resolved, or nothing.
std::filesystem::path real(const std::filesystem::path& path);

struct FolderEntries {
  /// A link counts as a file.
  std::vector<std::string> files;
  std::vector<std::string> folders;
  std::error_code error;
};

/// The names in a folder, as far as it can be read.
FolderEntries read_folder(const std::filesystem::path& path);

}  // namespace tensord
