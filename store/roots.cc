#include "store/roots.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <climits>
#include <set>

#include "store/format/folder.h"
#include "store/tensor/fail.h"
#include "store/tensor/text.h"

namespace tensord {
namespace {

namespace fs = std::filesystem;

constexpr int kMaxListDepth = 16;
constexpr std::size_t kMaxListed = 100'000;

fs::path normal(const fs::path& path) {
  const fs::path clean = path.lexically_normal();
  return clean.has_filename() ? clean : clean.parent_path();
}

bool is_within(const fs::path& path, const fs::path& folder) {
  return !folder.empty() &&
         std::mismatch(folder.begin(), folder.end(), path.begin(), path.end()).first ==
             folder.end();
}

/// `path` with its symlinks resolved, or nothing.
fs::path real(const fs::path& path) {
  std::error_code ignored;
  return fs::canonical(path, ignored);
}

/// Where the files of `folder` really are, if it is in a Hugging Face cache's snapshots.
fs::path blobs_of(fs::path folder) {
  for (; folder.has_relative_path(); folder = folder.parent_path()) {
    const fs::path repository = folder.parent_path();
    if (folder.filename() == "snapshots" &&
        repository.filename().native().find("--") != std::string::npos) {
      return repository / "blobs";
    }
  }
  return {};
}

void check_name(const std::string& name) {
  if (name.empty() || name.size() >= PATH_MAX || name.find('\0') != std::string::npos) {
    fail(ErrorCode::invalid_argument, "{} is no path", quote(name));
  }
}

struct Folder {
  std::vector<std::string> files;
  std::vector<std::string> folders;
  std::error_code error;
};

/// The names in a folder, as far as it can be read. A link counts as a file.
Folder read_folder(const fs::path& path) {
  Folder folder;
  for (fs::directory_iterator it(path, folder.error), end; !folder.error && it != end;
       it.increment(folder.error)) {
    std::error_code ignored;
    const bool is_file = it->is_symlink(ignored) || !it->is_directory(ignored);
    (is_file ? folder.files : folder.folders).push_back(it->path().filename());
  }
  return folder;
}

void list_folder(const fs::path& root, const fs::path& relative, int depth,
                 std::set<std::string>& found) {
  Folder folder = read_folder(root / relative);
  for (const std::string& name : folder.folders) {
    if (!name.starts_with('.') && depth < kMaxListDepth) {
      list_folder(root, relative / name, depth + 1, found);
    }
  }
  for (const std::string& name : main_files(std::move(folder.files), has_checkpoint_extension)) {
    found.insert(relative / name);
  }
  if (found.size() > kMaxListed) {
    fail(ErrorCode::limit, "the roots hold more than {} checkpoints, too many to list",
         with_commas(kMaxListed));
  }
}

}  // namespace

Roots::Roots(const std::vector<Root>& roots, Notify notify) : notify_(std::move(notify)) {
  for (const Root& root : roots) {
    std::error_code error;
    const bool is_folder = fs::is_directory(fs::status(root.path, error));
    if (error) fail_system("cannot serve " + quote(root.path.native()), error.value());
    roots_.push_back({{normal(fs::absolute(root.path)), root.direct}, is_folder});
  }
}

Roots Roots::everything() {
  Roots roots({{"/"}}, nullptr);
  roots.confined_ = false;
  return roots;
}

/// The root whose own name `path` starts with.
const Roots::Entry* Roots::root_of(const fs::path& path) const {
  const auto found =
      std::ranges::find_if(roots_, [&](const Entry& root) { return is_within(path, root.path); });
  return found == roots_.end() ? nullptr : &*found;
}

// Returns nothing both for what is missing and for what is outside, so a caller who can plant a
// symlink learns nothing from it.
std::optional<Location> Roots::open(const fs::path& path, const Entry& root) const {
  Fd handle(::open(path.c_str(), O_PATH | O_CLOEXEC));
  if (!handle) {
    const bool is_ours = errno == EMFILE || errno == ENFILE || errno == ENOMEM;
    if (is_ours || (!confined_ && errno != ENOENT && errno != ENOTDIR)) {
      fail_system("cannot open " + quote(path.native()));
    }
    return std::nullopt;
  }
  const fs::path target = fs::read_symlink(handle.proc_path());
  // Roots are resolved anew each time, because one may be a link that the operator retargets.
  const auto holds = [&](const Entry& r) { return is_within(target, real(r.path)); };
  const auto holds_blob = [&](const Entry& r) {
    const fs::path folder = real(path.parent_path());
    return is_within(folder, real(r.path)) && is_within(target, blobs_of(folder));
  };
  if (confined_ && !holds(root) && !holds_blob(root) && std::ranges::none_of(roots_, holds)) {
    notify_(fmt::format("refused {}, which leads outside the roots. To serve it, add the root {}.",
                        quote(path.native()), quote(target.parent_path().native())));
    return std::nullopt;
  }
  struct stat status {};
  if (fstat(handle.get(), &status) != 0) fail_system("cannot open " + quote(path.native()));
  if (!S_ISREG(status.st_mode) && !S_ISDIR(status.st_mode)) {
    fail(ErrorCode::bad_checkpoint, "{} is a FIFO, a socket or a device, not a file",
         quote(path.native()));
  }
  const auto vouches = [&](const Entry& r) { return r.direct && (holds(r) || holds_blob(r)); };
  return Location{path, std::move(handle), S_ISDIR(status.st_mode),
                  vouches(root) || std::ranges::any_of(roots_, [&](const Entry& r) {
                    return is_within(path, r.path) && vouches(r);
                  })};
}

void Roots::refuse_missing(const std::string& name) const {
  if (!confined_) fail(ErrorCode::checkpoint_not_found, "{}: no such file or folder", quote(name));
  fail(ErrorCode::checkpoint_not_found,
       "{} is not under the daemon's roots: there is no such file, the daemon may not look there, "
       "or it is a link that leads outside (the daemon's log then names the root to add). "
       "\"tensorctl ls\" lists the checkpoints.",
       quote(name));
}

Location Roots::locate(const std::string& name) const {
  check_name(name);
  const fs::path given = confined_ ? normal(name) : fs::absolute(name);
  bool is_inside = false;
  for (const Entry& root : roots_) {
    std::vector<fs::path> paths{normal(root.path / given)};
    if (!confined_) paths = {given};
    if (given == root.path.filename()) paths.push_back(root.path);
    for (const fs::path& path : paths) {
      if (!is_within(path, root.path)) continue;
      is_inside = true;
      if (auto found = open(path, root)) return std::move(*found);
    }
  }
  if (is_inside) refuse_missing(name);
  // The caller may know a root by the name that its symlinks resolve to.
  for (const Entry& root : roots_) {
    if (!is_within(given, real(root.path))) continue;
    if (auto found = open(given, root)) return std::move(*found);
    refuse_missing(name);
  }
  fail(ErrorCode::permission_denied,
       "{} is outside the daemon's roots. To serve it, start tensord with {} as a root.",
       quote(name), given.is_absolute() ? quote(given.native()) : "its folder");
}

Location Roots::locate_beside(const Location& anchor, const std::string& name) const {
  check_name(name);
  const fs::path folder = anchor.is_folder ? anchor.path : anchor.path.parent_path();
  // A root that is one file brings the shards that it names in its own folder.
  const Entry* root = root_of(anchor.path);
  const Entry scope = root != nullptr && root->is_folder
                          ? *root
                          : Entry{{folder, anchor.direct}, /*is_folder=*/true};
  if (auto found = open(folder / name, scope)) return std::move(*found);
  fail(
      ErrorCode::bad_checkpoint, "{} is missing{}. Is the download incomplete?", quote(name),
      confined_ ? ", or lies outside the daemon's roots (its log then names the root to add)" : "");
}

std::vector<std::string> Roots::list() const {
  if (!confined_) fail(ErrorCode::unsupported, "the embedded store has no roots to list");
  std::set<std::string> found;
  for (const Entry& root : roots_) {
    if (root.is_folder) {
      list_folder(root.path, "", 0, found);
    } else {
      found.insert(root.path.filename());
    }
  }
  return {found.begin(), found.end()};
}

std::vector<std::string> file_names(const fs::path& folder) {
  Folder read = read_folder(folder);
  if (read.error) fail_system("cannot list the folder", read.error.value());
  return std::move(read.files);
}

}  // namespace tensord
