#include "store/source/paths.h"

#include <algorithm>

namespace tensord {

namespace fs = std::filesystem;

bool is_within(const fs::path& path, const fs::path& folder) {
  return !folder.empty() &&
         std::mismatch(folder.begin(), folder.end(), path.begin(), path.end()).first ==
             folder.end();
}

fs::path real(const fs::path& path) {
  std::error_code ignored;
  return fs::canonical(path, ignored);
}

FolderEntries read_folder(const fs::path& path) {
  FolderEntries folder;
  for (fs::directory_iterator it(path, folder.error), end; !folder.error && it != end;
       it.increment(folder.error)) {
    std::error_code ignored;
    const bool is_file = it->is_symlink(ignored) || !it->is_directory(ignored);
    (is_file ? folder.files : folder.folders).push_back(it->path().filename());
  }
  return folder;
}

}  // namespace tensord
