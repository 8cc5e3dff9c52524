#pragma once

#include <atomic>
#include <deque>
#include <functional>

#include "store/source/pager.h"
#include "store/source/snapshot.h"

namespace tensord {

/// A file of a checkpoint, under the name by which the main file refers to it.
struct Member {
  std::string name;
  std::shared_ptr<const MappedFile> file;
  bool direct = false;
};

using OpenMember = std::function<Member(const std::string& name)>;

/// A checkpoint whose files are on this host.
class FileSnapshot final : public Snapshot {
 public:
  /// Reads the index, and nothing more.
  FileSnapshot(const Member& main, const OpenMember& open_sibling);

  /// Whether these lead to the very files that this snapshot was read from.
  bool is_made_of(const Member& main, const OpenMember& open_sibling) const;

  const Index& index() const override { return index_; }
  const std::string& version() const override { return version_; }
  std::span<const std::shared_ptr<const MappedFile>> files() const override { return files_; }
  State state() const override;
  Grain grain() const override { return {kHugePage, 2 * kHugePage}; }
  bool is_direct(std::uint32_t number) const override { return members_[number].direct; }

  void prefetch(Parts parts, const Poll& poll) const override;
  void read_in(Parts parts, const Poll& poll) const override;
  void read_around(Parts parts, const Poll& poll) const override;
  void read(Parts parts, std::byte* out, const Poll& poll) const override;
  void release(Parts parts) const override;
  void check(Parts parts, Ask ask) const override;
  void verify(const Poll& poll) const override;

 private:
  Index read_members(const Member& main, const OpenMember& open_sibling);
  void read_files(const std::function<void()>& read) const;

  std::vector<Member> members_;
  std::vector<std::shared_ptr<const MappedFile>> files_;
  mutable std::deque<Pager> pagers_;  ///< One for each file.
  Index index_;
  std::string version_;
};

}  // namespace tensord
