#pragma once

#include <atomic>
#include <mutex>

#include "server/upstream_origin.h"
#include "store/snapshot.h"

namespace tensord {

/// A checkpoint at another daemon. It keeps the index, and fetches elements as they are read.
///
/// It holds its version at the origin, so that it outlasts a file that is replaced there. Every
/// call names that version, or a replica's copy of it, so no two versions are ever mixed.
class UpstreamSnapshot final : public Snapshot {
 public:
  /// `name` is what the origin was asked for, and `held` its answer.
  UpstreamSnapshot(std::shared_ptr<Origin> origin, std::string name, Held held, const Poll& poll);

  /// Goes on with `held` if it is this version, or a replica's copy of it.
  bool adopt(const Held& held) const;

  /// Whether, when last asked, the origin had another version under the name, or none.
  bool is_outdated() const { return is_outdated_; }

  const Index& index() const override { return index_; }
  const std::string& version() const override { return version_; }
  /// Asks the origin now and then. An idle hold would keep a deleted file on its disk for ever.
  State state() const override;
  /// Large pieces hide a round trip. Only tiny tensors are fetched without being asked for.
  Grain grain() const override { return {8 * kHugePage, 16 << 10}; }

  void read(Parts parts, std::byte* out, const Poll& poll) const override;
  /// The origin checks each reply against its files before it sends it.
  void check(Parts /*parts*/) const override {}
  void verify(const Poll& poll) const override;

 private:
  Held current() const;
  Index fetch_index(const Poll& poll) const;
  void fetch(std::vector<Part>& parts, std::byte* base, const Origin::Turn& turn) const;
  void renew_hold(const Poll& poll) const;
  void persist(const Poll& poll, const Origin::Attempt& attempt) const;

  const std::shared_ptr<Origin> origin_;
  const std::string name_;
  const std::string version_;
  mutable std::mutex mutex_;
  mutable Held held_;
  mutable std::atomic<bool> is_outdated_ = false;
  mutable std::atomic<Origin::Clock::time_point> asked_ = Origin::Clock::now();
  const Index index_;
};

}  // namespace tensord
