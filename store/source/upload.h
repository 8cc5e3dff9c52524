#pragma once

#include "store/source/snapshot.h"

namespace tensord {

/// Blocks of a worker's own bytes, as a checkpoint of u8 vectors that has no name.
class Upload final : public Snapshot {
 public:
  /// `file` has the blocks, none of them empty, one after another. Throws unless it is sealed.
  Upload(const Fd& file, std::span<const std::uint64_t> sizes, uid_t owner);

  Bytes block(std::uint32_t number) const;

  const Index& index() const override { return index_; }
  const std::string& version() const override { return version_; }
  State state() const override { return State::current; }
  std::optional<uid_t> owner() const override { return owner_; }
  std::uint64_t largest_neighbour() const override { return 0; }
  void read(const ReadRequest& request) const override;
  void verify(const Poll& /*poll*/) const override {}

 private:
  const uid_t owner_;
  const std::string version_;
  const Mapping mapping_;
  const Index index_;
};

}  // namespace tensord
