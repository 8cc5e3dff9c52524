// The layout of a Hugging Face cache: CACHE/models--ORG--NAME has refs/BRANCH, which names a
// commit, and snapshots/COMMIT, whose files are links to blobs.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace tensord {

/// Whether `path`, in a snapshot or among the blobs, has led to a blob of its own repository.
bool is_own_blob(const std::filesystem::path& path, const std::filesystem::path& target);

/// The caches that `root` is in, is, or holds within a few levels, and the user's own.
std::vector<std::filesystem::path> hub_caches(const std::filesystem::path& root);

/// Where the user's own programs keep their downloads.
std::filesystem::path default_hub_cache();

/// What "ORG/NAME[@REVISION][/FILE]" stands for in `cache`. Empty if that has no such revision.
std::filesystem::path hub_path(const std::filesystem::path& cache, const std::string& id);

/// The inverse of hub_path. Empty for a path that is in no snapshot.
std::string hub_id(const std::filesystem::path& path);

}  // namespace tensord
