#include "client/naming.h"

#include <algorithm>

#include "store/base/fail.h"
#include "store/base/text.h"
#include "store/format/file_name.h"
#include "store/source/paths.h"

namespace tensord {
namespace {

namespace fs = std::filesystem;

bool is_folder_without_weights(const fs::path& path) {
  const FolderEntries folder = read_folder(path);
  return !folder.error && std::ranges::none_of(folder.files, has_checkpoint_extension);
}

}  // namespace

void with_daemons_name(const std::string& name,
                       const std::function<void(const std::string&)>& action) {
  const auto ask = [&](const fs::path& path) { action(as_utf8(path.native())); };
  const fs::path path = name;
  std::error_code ignored;
  // The daemon cannot follow ".." out of a link, as this process would.
  const bool climbs = std::find(path.begin(), path.end(), "..") != path.end();
  if (path.is_relative() && !fs::exists(path, ignored)) return ask(path);
  const fs::path folder = climbs ? real(fs::absolute(path).parent_path()) : "";
  const fs::path own = folder.empty() ? fs::absolute(path) : folder / path.filename();
  try {
    try {
      return ask(own);
    } catch (const Error& error) {
      // A link from elsewhere may lead under the roots.
      if (error.code() != ErrorCode::permission_denied) throw;
      const fs::path target = real(own);
      if (target.empty() || target == own) throw;
      return ask(target);
    }
  } catch (const Error& error) {
    if (path.is_absolute() || (!is_absent(error) && error.code() != ErrorCode::bad_checkpoint))
      throw;
    try {
      if (is_folder_without_weights(path)) return ask(path);
    } catch (const Error& second) {
      if (!is_absent(second)) throw;
    }
    if (!is_absent(error)) throw;
    fail(error.code(), "{} is in the working folder, and {}", quote(name), error.what());
  }
}

}  // namespace tensord
