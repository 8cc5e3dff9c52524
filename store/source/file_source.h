#pragma once

#include <map>
#include <mutex>

#include "store/base/wait.h"
#include "store/source/file_snapshot.h"
#include "store/source/roots.h"

namespace tensord {

/// The checkpoints under the roots.
class FileSource final : public Source {
 public:
  explicit FileSource(Roots roots) : roots_(std::make_shared<Roots>(std::move(roots))) {}

  /// Opens that are under way go on with the earlier roots, which it returns.
  std::shared_ptr<const Roots> replace_roots(Roots roots);
  std::shared_ptr<const Roots> roots();

  Opened open(const std::string& name, const std::string& version, const Lookup& lookup) override;
  std::vector<std::string> list(const Lookup& lookup) override;

 private:
  /// It refers to both arguments.
  Folder describe(const Roots& roots, const Location& folder);
  Component component_of(const Roots& roots, const Location& main, const std::string& subfolder,
                         const std::string& variant);
  Member map_shard(const Roots& roots, const Location& main, const std::string& name);
  Member map(const Location& location, const std::string& name);
  std::shared_ptr<const Snapshot> snapshot_of(const Roots& roots, const std::string& name,
                                              const Location& main, const Lookup& lookup);

  FileTable files_;
  const ReadResources resources_ = ReadResources::for_this_process();
  const std::shared_ptr<void> reclaimer_ = ledger().add(
      {Expense::read_ahead, std::bind_front(&Staging::reclaim, resources_.staging.get())});

  std::mutex mutex_;
  std::shared_ptr<const Roots> roots_;
  /// By the id of the main file. One shard index can lead to other shards in each folder it is in.
  WeakMap<std::multimap<std::uint64_t, std::weak_ptr<const FileSnapshot>>> snapshots_;
  /// At reading an index, by the same id.
  Turns<std::uint64_t> turns_;
};

}  // namespace tensord
