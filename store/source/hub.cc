#include "store/source/hub.h"

#include <algorithm>
#include <cstdlib>

#include "store/base/fail.h"
#include "store/base/text.h"
#include "store/base/wait.h"
#include "store/os/fd.h"
#include "store/source/paths.h"

namespace tensord {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kPrefix = "models--";
constexpr std::size_t kCommitLength = 40;
constexpr std::size_t kShortestCommit = 7;
constexpr std::size_t kShownCommit = 12;

bool is_repository(const fs::path& path) { return path.filename().native().starts_with(kPrefix); }

/// The repository in whose snapshots or blobs `folder` is, or nothing.
fs::path repository_of(fs::path folder) {
  for (; folder.has_relative_path(); folder = folder.parent_path()) {
    if ((folder.filename() == "snapshots" || folder.filename() == "blobs") &&
        folder.parent_path().filename().native().find("--") != std::string::npos) {
      return folder.parent_path();
    }
  }
  return {};
}

/// The commit that a branch or a tag names, or nothing.
std::string commit_of(const fs::path& repository, const fs::path& reference) try {
  const fs::path file = repository / "refs" / reference;
  std::error_code ignored;
  if (fs::file_size(file, ignored) > 2 * kCommitLength) return {};
  const std::string commit(trim(read_file(file)));
  return commit.find_first_not_of("0123456789abcdef") == std::string::npos ? commit : "";
} catch (const Error& error) {
  if (is_circumstance(error)) throw;
  return {};
}

/// The one snapshot whose commit starts so, or nothing.
std::string commit_starting(const fs::path& repository, const std::string& start) {
  std::vector<std::string> commits = read_folder(repository / "snapshots").folders;
  std::erase_if(commits, [&](const std::string& commit) { return !commit.starts_with(start); });
  return commits.size() == 1 && start.size() >= kShortestCommit ? commits[0] : "";
}

/// `rest` is what follows the name in an id: nothing, "/FILE" or "@REVISION[/FILE]".
fs::path path_in(const fs::path& repository, std::string rest) {
  rest = rest.starts_with('@') ? rest.substr(1) : "main" + rest;
  // A revision can have slashes too, as in "refs/pr/1".
  for (std::size_t end = 0; end < rest.size();) {
    end = std::min(rest.find('/', end + 1), rest.size());
    const std::string revision = rest.substr(0, end);
    std::string commit = commit_of(repository, fs::path(revision).relative_path());
    if (commit.empty()) commit = commit_starting(repository, lower_case(revision));
    if (!commit.empty()) return repository / "snapshots" / (commit + rest.substr(end));
  }
  return {};
}

}  // namespace

// A blob in the store that all repositories share counts only if the way to it is through this
// repository's own link.
bool is_own_blob(const fs::path& path, const fs::path& target) {
  constexpr int kMaxLinks = 8;
  constexpr std::size_t kHashLength = 64;
  const fs::path repository = repository_of(real(path.parent_path()));
  if (repository.empty()) return false;
  if (is_within(target, repository / "blobs")) return true;
  if (target.parent_path().parent_path() != repository.parent_path() / "blobs" ||
      target.filename().native().size() != kHashLength) {
    return false;
  }
  std::error_code error;
  fs::path link = path;
  for (int links = 0; links < kMaxLinks && !error; ++links) {
    const fs::path folder = real(link.parent_path());
    if (folder == repository / "blobs") return real(folder / link.filename()) == target;
    link = folder / fs::read_symlink(link, error);
  }
  return false;
}

fs::path default_hub_cache() {
  for (const auto& [variable, rest] : {std::pair{"HF_HUB_CACHE", ""},
                                       {"HF_HOME", "hub"},
                                       {"XDG_CACHE_HOME", "huggingface/hub"},
                                       {"HOME", ".cache/huggingface/hub"}}) {
    const char* value = std::getenv(variable);
    if (value != nullptr && *value != '\0') return fs::absolute(value) / rest;
  }
  return {};
}

std::vector<fs::path> hub_caches(const fs::path& root) {
  constexpr int kMaxDepth = 3;
  constexpr std::size_t kMaxFolders = 512;
  for (fs::path above = root; above.has_relative_path(); above = above.parent_path()) {
    if (is_repository(above)) return {above.parent_path()};
  }
  std::vector<fs::path> caches;
  std::vector<std::pair<fs::path, int>> folders{{root, 0}};
  for (std::size_t i = 0; i < std::min(folders.size(), kMaxFolders); ++i) {
    poll_thread();
    const auto [folder, depth] = folders[i];
    std::vector<std::string> names = read_folder(folder).folders;
    std::ranges::sort(names);
    if (std::erase_if(names, is_repository) > 0) caches.push_back(folder);
    for (const std::string& name : names) {
      if (depth < kMaxDepth && (!name.starts_with('.') || name == ".cache")) {
        folders.emplace_back(folder / name, depth + 1);
      }
    }
  }
  if (is_within(default_hub_cache(), root)) caches.push_back(default_hub_cache());
  return caches;
}

fs::path hub_path(const fs::path& cache, const std::string& id) {
  // The oldest models have no organisation.
  const std::size_t first = std::min(id.find_first_of("/@"), id.size());
  const std::size_t second = std::min(id.find_first_of("/@", first + 1), id.size());
  for (const std::size_t end : {id[first] == '/' ? second : first, first}) {
    std::string name = id.substr(0, end);
    if (end > first) name.replace(first, 1, "--");
    fs::path path = path_in(cache / (std::string(kPrefix) + name), id.substr(end));
    if (!path.empty()) return path;
  }
  return {};
}

std::string hub_id(const fs::path& path) {
  const fs::path repository = repository_of(path);
  if (!is_repository(repository) || !is_within(path.parent_path(), repository / "snapshots")) {
    return {};
  }
  std::string id = repository.filename().native().substr(kPrefix.size());
  if (const std::size_t dashes = id.find("--"); dashes != std::string::npos) {
    id.replace(dashes, 2, "/");
  }
  const std::string rest = path.lexically_relative(repository / "snapshots");
  const std::string commit = rest.substr(0, rest.find('/'));
  if (commit != commit_of(repository, "main")) id += '@' + commit.substr(0, kShownCommit);
  return id + rest.substr(commit.size());
}

}  // namespace tensord
