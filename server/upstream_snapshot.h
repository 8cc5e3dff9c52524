#pragma once

#include <atomic>
#include <chrono>
#include <mutex>

#include "client/link.h"
#include "store/snapshot.h"

namespace tensord {

/// How long a fetch goes on trying while the origin sends nothing.
inline constexpr std::chrono::seconds kOutageLimit{20};

/// Whether the origin could not be reached, as opposed to having answered with an error.
bool is_outage(const Error& error);

/// A checkpoint at another daemon. It keeps the index, and fetches elements as they are read.
class UpstreamSnapshot final : public Snapshot {
 public:
  /// `name` is what the origin was asked for, and `held` its answer.
  UpstreamSnapshot(std::shared_ptr<Link> origin, std::string name, Held held, const Poll& poll);

  /// Goes on with `held` if it is this version, or a replica's copy of it.
  bool adopt(const Held& held) const;

  const Index& index() const override { return index_; }
  const std::string& version() const override { return version_; }
  State state() const override { return is_gone_ ? State::outdated : State::current; }
  /// Large pieces hide a round trip. Only tiny tensors are fetched without being asked for.
  Grain grain() const override { return {8 * kHugePage, 16 << 10}; }

  void read(Parts parts, std::byte* out, const Poll& poll) const override;
  /// The origin checks each reply against its files before it sends it.
  void check(Parts /*parts*/) const override {}
  void verify(const Poll& poll) const override;

 private:
  Index fetch_index(const Poll& poll) const;
  void fetch(std::vector<Part>& parts, std::byte* base, const Poll& poll) const;
  void find_replica(const Poll& poll) const;
  Held current() const;

  const std::shared_ptr<Link> origin_;
  const std::string name_;
  const std::string version_;
  mutable std::mutex mutex_;
  mutable Held held_;
  mutable std::atomic<bool> is_gone_ = false;
  const Index index_;
};

}  // namespace tensord
