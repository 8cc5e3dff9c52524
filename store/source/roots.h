#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "store/os/fd.h"
#include "store/source/paths.h"

namespace tensord {

/// A file or a folder whose checkpoints may be served.
struct Root {
  std::filesystem::path path;
  /// The operator's word that its files never change, so workers may map them.
  bool direct = false;
};

/// A file or a folder under the roots.
struct Location {
  /// Absolute, and as the caller named it: symlinks are not resolved.
  std::filesystem::path path;
  /// An O_PATH descriptor, which can be checked without the side effects of opening a device.
  Fd handle;
  bool is_folder = false;
  bool direct = false;
};

/// Confines paths. A path is opened first and judged by where the kernel says it led, so no
/// symlink or rename can come between the check and the use.
class Roots {
 public:
  /// Hears what only the operator may know: that a link leads outside, and where to.
  using Notify = std::function<void(const std::string&)>;

  /// Throws if a root does not exist.
  Roots(const std::vector<Root>& roots, Notify notify);

  /// Every path that the process can read, relative to its working folder.
  static Roots everything();

  bool empty() const { return roots_.empty(); }

  /// Whether an absolute path, as it is written, lies in a root or in what a root resolves to.
  bool covers(const std::filesystem::path& path) const;

  /// What a caller's name for a checkpoint stands for: a path, or else a Hugging Face id. A path
  /// that is not UTF-8 may be spelled as as_utf8 gives it. Throws if that spelling fits two files.
  Location locate(const std::string& name) const;

  /// A file that `anchor`, a folder or a main file, calls `name`.
  Location locate_beside(const Location& anchor, const std::string& name) const;

  /// The names of the checkpoints, found without opening any.
  std::vector<std::string> list() const;

 private:
  struct Entry : Root {
    bool is_folder = false;
  };

  std::optional<Location> open(const std::filesystem::path& path, const Entry& root) const;
  std::optional<Location> open_spelled(const std::filesystem::path& path,
                                       const std::filesystem::path& base, const Entry& root) const;
  std::optional<Location> open_hub_id(const std::string& id) const;
  const Entry* root_of(const std::filesystem::path& path) const;
  [[noreturn]] void refuse_missing(const std::string& name) const;

  std::vector<Entry> roots_;
  Notify notify_;
  bool confined_ = true;
};

}  // namespace tensord
