#include "store/source/file_source.h"

#include <algorithm>

#include "store/base/fail.h"
#include "store/base/text.h"
#include "store/base/wait.h"
#include "store/format/folder.h"
#include "store/format/format.h"
#include "store/os/heap_meter.h"

namespace tensord {
namespace {

/// Empty unless a config.json that the daemon may read is in that folder, or beside that file,
/// or in their `subfolder`.
std::string config_of(const Roots& roots, const Location& place,
                      const std::filesystem::path& subfolder = {}) try {
  const Location config = roots.locate_beside(place, subfolder / "config.json");
  std::error_code ignored;
  const bool fits =
      std::filesystem::file_size(config.handle.proc_path(), ignored) <= kMaxConfigBytes;
  return fits ? read_file(config.handle.proc_path()) : "";
} catch (const Error& error) {
  if (is_circumstance(error)) throw;
  return {};
}

/// `name` in that folder or beside that file, if it is a folder or a link to one.
std::optional<Location> subfolder_of(const Roots& roots, const Location& place,
                                     const std::string& name) try {
  Location inner = roots.locate_beside(place, name);
  return inner.is_folder ? std::optional(std::move(inner)) : std::nullopt;
} catch (const Error& error) {
  if (is_circumstance(error)) throw;
  return std::nullopt;
}

// Calls after Open name a checkpoint by its path alone, but no one file stands for a variant of a
// pipeline. So "FOLDER/model_index.fp16.json" does.
constexpr std::string_view kBeforeVariant = "/model_index.";
constexpr std::string_view kAfterVariant = ".json";

/// The folder and the variant that such a path stands for. Of any other, itself and `variant`.
std::pair<std::string, std::string> split_variant(const std::string& path,
                                                  const std::string& variant) {
  const std::size_t at = path.rfind(kBeforeVariant);
  const std::string rest = at == std::string::npos ? "" : path.substr(at + kBeforeVariant.size());
  if (!rest.ends_with(kAfterVariant) || rest.find('/') != std::string::npos) return {path, variant};
  return {path.substr(0, at), rest.substr(0, rest.size() - kAfterVariant.size())};
}

}  // namespace

std::shared_ptr<const Roots> FileSource::replace_roots(Roots roots) {
  const std::lock_guard lock(mutex_);
  return std::exchange(roots_, std::make_shared<Roots>(std::move(roots)));
}

std::shared_ptr<const Roots> FileSource::roots() {
  const std::lock_guard lock(mutex_);
  return roots_;
}

Member FileSource::map(const Location& location, const std::string& name) {
  if (location.is_folder) fail(ErrorCode::bad_checkpoint, "{} is a folder", quote(name));
  return {name, files_.map(location.handle, location.path), location.direct};
}

Folder FileSource::describe(const Roots& roots, const Location& folder) {
  const FolderEntries listing = read_folder(folder.handle.proc_path());
  if (listing.error) fail_system("cannot list the folder", listing.error.value());
  const auto sniff = [&, this](const std::string& name) {
    try {
      return is_checkpoint(name, map(roots.locate_beside(folder, name), name).file->bytes());
    } catch (const Error& error) {
      if (is_circumstance(error)) throw;
      // Left out, a checkpoint that is being written would make another look like the only one.
      return has_checkpoint_extension(name);
    }
  };
  const auto subfolders = [&, listing](const auto& wanted) {
    const auto has_wanted = [&](const std::string& name) {
      const std::optional<Location> inner = subfolder_of(roots, folder, name);
      return inner && wanted(read_folder(inner->handle.proc_path()).files);
    };
    Names names = listing.folders;
    names.insert(names.end(), listing.files.begin(), listing.files.end());
    std::erase_if(
        names, [&](const std::string& name) { return name.starts_with('.') || !has_wanted(name); });
    return names;
  };
  const bool has_config = std::ranges::find(listing.files, "config.json") != listing.files.end();
  return {listing.files, sniff, has_config ? config_of(roots, folder) : "", subfolders};
}

Component FileSource::component_of(const Roots& roots, const Location& main,
                                   const std::string& subfolder, const std::string& variant) {
  const Reservation for_handle(Expense::buffers, descriptors_amount(1));
  const std::optional<Location> inner = subfolder_of(roots, main, subfolder);
  return choose_component(inner ? std::optional(describe(roots, *inner)) : std::nullopt, variant);
}

Member FileSource::map_shard(const Roots& roots, const Location& main,
                             const std::string& name) try {
  const Reservation for_handle(Expense::buffers, descriptors_amount(1));
  return map(roots.locate_beside(main, name), name);
} catch (const Error& error) {
  if (is_circumstance(error)) throw;
  const Names others = other_split(name, read_folder(main.path.parent_path()).files);
  if (others.empty()) throw;
  fail(error.code(),
       "it names {}, but the folder holds another split of the model: {}. Are the files of two "
       "saves?",
       quote(name), quote_some(others));
}

std::shared_ptr<const Snapshot> FileSource::snapshot_of(const Roots& roots, const std::string& name,
                                                        const Location& location,
                                                        const Lookup& lookup) {
  const Poll& poll = lookup.poll;
  const Member main = map(location, location.path.filename());
  const std::uint64_t id = main.file->id();
  const Neighbourhood folder{
      [&](const std::string& shard) { return map_shard(roots, location, shard); },
      [&](const std::string& subfolder) { return config_of(roots, location, subfolder); },
      [&](const std::string& subfolder) {
        return component_of(roots, location, subfolder, lookup.variant);
      }};

  std::vector<std::shared_ptr<const FileSnapshot>> candidates;
  const auto turn = turns_.take(id, poll);
  std::unique_lock lock(mutex_);
  for (auto [it, end] = snapshots_.equal_range(id); it != end; ++it) {
    if (auto snapshot = it->second.lock()) candidates.push_back(std::move(snapshot));
  }
  lock.unlock();
  for (const auto& candidate : candidates) {
    if (candidate->members().are(main, folder, poll)) return candidate;
  }
  auto snapshot = std::make_shared<const FileSnapshot>(name, main, folder, resources_, poll);
  lock.lock();
  snapshots_.emplace(id, snapshot);
  snapshots_.prune();
  return snapshot;
}

std::vector<std::string> FileSource::list(const Lookup& /*lookup*/) {
  const Reservation for_handles(Expense::requests, descriptors_amount(2));
  return HeapMeter().run([&] { return roots()->list(); });
}

Opened FileSource::open(const std::string& name, const std::string& /*version*/,
                        const Lookup& lookup) {
  // For a folder, a file in it, and a look at that.
  const Reservation for_handles(Expense::requests, descriptors_amount(3));
  const std::shared_ptr<const Roots> kept = this->roots();
  const Roots& roots = *kept;
  const auto [named, variant] = split_variant(name, lookup.variant);
  Location location = roots.locate(named);
  std::string path = location.path;
  std::filesystem::path shown = named;
  try {
    if (location.is_folder) {
      const std::string main = choose_main_file(describe(roots, location), variant);
      location = roots.locate_beside(location, main);
      shown /= main;
      if (!variant.empty()) {
        path = is_pipeline_index(main)
                   ? fmt::format("{}{}{}{}", location.path.parent_path().native(), kBeforeVariant,
                                 variant, kAfterVariant)
                   : location.path.native();
      }
    } else if (!variant.empty()) {
      fail(ErrorCode::invalid_argument, "it is a file, and only a folder has variants such as {}",
           quote(variant));
    }
    return {as_utf8(path), snapshot_of(roots, as_utf8(path), location, {lookup.poll, {}, variant})};
  } catch (const Error& error) {
    fail(error.code(), "{}: {}", printable(shown.native()), error.what());
  }
}

}  // namespace tensord
