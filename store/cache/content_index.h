// Finds results by their bytes, so that what workers share of their own is stored once.
//
// Nothing that a worker says is believed. The index takes its fingerprints from sealed memory, and
// calls two blocks equal only when it has compared them. A fingerprint that a worker sends gets it
// a suggestion, which that worker compares for itself.
//
// A worker can read all of a segment that it is lent. So it is lent another user's only when it has
// shown that it has every byte of it.
#pragma once

#include <map>
#include <set>

#include "store/cache/cache.h"
#include "store/source/upload.h"

namespace tensord {

/// Thread-safe. It costs nothing until it is first used.
class ContentIndex {
 public:
  explicit ContentIndex(Cache& cache) : cache_(cache) {}

  /// What a worker says of a block.
  struct Claim {
    std::uint64_t size;
    std::uint64_t fingerprint;

    bool operator<(const Claim& other) const {
      return std::tie(size, fingerprint) < std::tie(other.size, other.fingerprint);
    }
  };

  /// For each claim, the newest result that fits it, or no placement.
  std::vector<Placement> suggest(std::span<const Claim> claims, uid_t user, const Poll& poll);

  /// A placement for each block. Those that the cache lacks are added to it.
  std::vector<Placement> store(const std::shared_ptr<const Upload>& upload, const Poll& poll);

 private:
  struct Known {
    std::uint64_t segment;
    std::uint64_t offset;
  };

  void catch_up(const Poll& poll);
  Placement find(const Claim& claim, const std::function<bool(const Placement&)>& is_wanted);
  std::vector<Placement> find_equal(const Upload& upload, const Poll& poll);

  Cache& cache_;
  /// One call at a time, so that of workers who bring the same bytes only the first adds them.
  Turns<int> turns_;
  std::set<std::uint64_t> segments_;
  std::multimap<Claim, Known> known_;
};

}  // namespace tensord
