#include "store/file_source.h"

#include "store/format/folder.h"
#include "store/format/format.h"
#include "store/os/wait.h"
#include "store/tensor/fail.h"
#include "store/tensor/text.h"

namespace tensord {

Member FileSource::map(const Location& location, const std::string& name) {
  if (location.is_folder) fail(ErrorCode::bad_checkpoint, "{} is a folder", quote(name));
  return {name, files_.map(location.handle, location.path), location.direct};
}

Location FileSource::main_file_of(const Location& folder) {
  const auto is_checkpoint = [&](const std::string& name) {
    try {
      return recognise(map(roots_.locate_beside(folder, name), name).file->bytes()) != nullptr;
    } catch (const Error&) {
      // Left out, a checkpoint that is being written would make another look like the only one.
      return has_checkpoint_extension(name);
    }
  };
  return roots_.locate_beside(
      folder, choose_main_file(file_names(folder.handle.proc_path()), is_checkpoint));
}

std::shared_ptr<const Snapshot> FileSource::snapshot_of(const Location& location,
                                                        const Poll& poll) {
  const Member main = map(location, location.path.filename());
  const std::uint64_t id = main.file->id();
  const OpenMember open_sibling = [&](const std::string& name) {
    return map(roots_.locate_beside(location, name), name);
  };

  std::vector<std::shared_ptr<const FileSnapshot>> candidates;
  const auto turn = turns_.take(id, poll);
  std::unique_lock lock(mutex_);
  for (auto [it, end] = snapshots_.equal_range(id); it != end; ++it) {
    if (auto snapshot = it->second.lock()) candidates.push_back(std::move(snapshot));
  }
  lock.unlock();
  for (const auto& candidate : candidates) {
    if (candidate->is_made_of(main, open_sibling)) return candidate;
  }
  auto snapshot = std::make_shared<const FileSnapshot>(main, open_sibling);
  lock.lock();
  snapshots_.emplace(id, snapshot);
  snapshots_.prune();
  return snapshot;
}

Opened FileSource::open(const std::string& name, const std::string& /*version*/,
                        const Lookup& lookup) {
  Location location = roots_.locate(name);
  std::string path = location.path;
  std::filesystem::path shown = name;
  try {
    if (location.is_folder) {
      location = main_file_of(location);
      shown /= location.path.filename();
    }
    return {std::move(path), snapshot_of(location, lookup.poll)};
  } catch (const Error& error) {
    fail(error.code(), "{}: {}", printable(shown.native()), error.what());
  }
}

}  // namespace tensord
