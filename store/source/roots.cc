#include "store/source/roots.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <climits>
#include <set>

#include "store/base/fail.h"
#include "store/base/text.h"
#include "store/format/cursor.h"
#include "store/format/file_name.h"
#include "store/source/hub.h"

namespace tensord {
namespace {

namespace fs = std::filesystem;

constexpr int kMaxListDepth = 16;
constexpr std::size_t kMaxSpellings = 256;
constexpr std::size_t kMaxListed = 100'000;

fs::path normal(const fs::path& path) {
  const fs::path clean = path.lexically_normal();
  return clean.has_filename() ? clean : clean.parent_path();
}

/// `path` as as_utf8 spells it within a longer path that is not UTF-8.
fs::path escaped(const fs::path& path) { return as_utf8("\xff" + path.native()).substr(4); }

/// The paths under `base` that `path` may be the spelling of, itself included.
std::vector<fs::path> spelled_as(const fs::path& path, const fs::path& base) {
  std::vector<fs::path> found{base};
  for (auto part = std::next(path.begin(), std::distance(base.begin(), base.end()));
       part != path.end(); ++part) {
    std::vector<fs::path> longer;
    for (const fs::path& folder : found) {
      longer.push_back(folder / *part);
      if (part->native().find("\\x") == std::string::npos) continue;
      const FolderEntries listing = read_folder(folder);
      for (const auto* names : {&listing.files, &listing.folders}) {
        for (const std::string& name : *names) {
          if (name != part->native() && escaped(name) == escaped(*part))
            longer.push_back(folder / name);
        }
      }
    }
    check_limit(longer.size(), kMaxSpellings, "paths that are spelled alike");
    found = std::move(longer);
  }
  std::erase_if(found,
                [&](const fs::path& other) { return other != path && is_utf8(other.native()); });
  return found;
}

void check_name(const std::string& name) {
  if (name.empty() || name.size() >= PATH_MAX || name.find('\0') != std::string::npos) {
    fail(ErrorCode::invalid_argument, "{} is no path", quote(name));
  }
}

void list_folder(const fs::path& root, const fs::path& relative, int depth,
                 std::set<std::string>& found) {
  poll_thread();
  FolderEntries folder = read_folder(root / relative);
  for (const std::string& name : folder.folders) {
    if ((!name.starts_with('.') || name == ".cache") && depth < kMaxListDepth) {
      list_folder(root, relative / name, depth + 1, found);
    }
  }
  for (const std::string& name : main_files(std::move(folder.files), has_checkpoint_extension)) {
    const std::string id = hub_id(root / relative / name);
    found.insert(as_utf8(id.empty() ? (relative / name).native() : id));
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
bool Roots::covers(const fs::path& path) const {
  return std::ranges::any_of(roots_, [&](const Entry& root) {
    const fs::path base = real(root.path);
    return is_within(escaped(path), escaped(root.path)) ||
           (!base.empty() && is_within(escaped(path), escaped(base)));
  });
}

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
    return is_within(real(path.parent_path()), real(r.path)) && is_own_blob(path, target);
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

/// Opens the one file that `path` spells, given that it starts with a spelling of `base`.
std::optional<Location> Roots::open_spelled(const fs::path& path, const fs::path& base,
                                            const Entry& root) const {
  std::optional<Location> found;
  for (const fs::path& candidate : spelled_as(path, base)) {
    auto next = open(candidate, root);
    if (found && next) {
      fail(ErrorCode::invalid_argument,
           "{} is the spelling of two paths, one of which is not UTF-8. Rename one.",
           quote(path.native()));
    }
    if (next) found = std::move(next);
  }
  return found;
}

std::optional<Location> Roots::open_hub_id(const std::string& id) const {
  for (const Entry& root : roots_) {
    if (!root.is_folder) continue;
    for (const fs::path& cache :
         confined_ ? hub_caches(root.path) : std::vector{default_hub_cache()}) {
      const fs::path path = normal(hub_path(cache, id));
      if (auto found = is_within(path, root.path) ? open(path, root) : std::nullopt) return found;
    }
  }
  return std::nullopt;
}

void Roots::refuse_missing(const std::string& name) const {
  if (!confined_) fail(ErrorCode::checkpoint_not_found, "{}: no such file or folder", quote(name));
  fail(ErrorCode::checkpoint_not_found,
       "{} is not under the daemon's roots: there is no such file or downloaded model, the daemon "
       "may not look there, "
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
    if (escaped(given) == escaped(root.path.filename())) paths.push_back(root.path);
    for (const fs::path& path : paths) {
      if (!is_within(escaped(path), escaped(root.path))) continue;
      is_inside = true;
      if (auto found = open_spelled(path, root.path, root)) return std::move(*found);
    }
  }
  if (is_inside) {
    if (auto found = name[0] == '/' ? std::nullopt : open_hub_id(normal(name)))
      return std::move(*found);
    refuse_missing(name);
  }
  // The caller may know a root by the name that its symlinks resolve to.
  for (const Entry& root : roots_) {
    const fs::path base = real(root.path);
    if (!is_within(escaped(given), escaped(base))) continue;
    if (auto found = open_spelled(given, base, root)) return std::move(*found);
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
  // Of a name in the folder itself, the caller may know whether it is there.
  const bool is_own = name.find('/') == std::string::npos;
  std::error_code ignored;
  if (!confined_ || (is_own && !fs::exists(fs::symlink_status(folder / name, ignored)))) {
    fail(ErrorCode::bad_checkpoint, "{} is missing. Is the download incomplete?", quote(name));
  }
  fail(ErrorCode::bad_checkpoint,
       "{} leads to no file, or outside the daemon's roots (its log then names the root to add)",
       quote(name));
}

std::vector<std::string> Roots::list() const {
  if (!confined_) {
    fail(ErrorCode::unsupported,
         "this store serves every file that its user can read, so it has no roots to list");
  }
  std::set<std::string> found;
  for (const Entry& root : roots_) {
    if (root.is_folder) {
      list_folder(root.path, "", 0, found);
    } else {
      found.insert(as_utf8(root.path.filename().native()));
    }
  }
  return {found.begin(), found.end()};
}

}  // namespace tensord
