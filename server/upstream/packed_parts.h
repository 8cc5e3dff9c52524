#pragma once

#include <map>

#include "store/plan/plan.h"

namespace tensord {

/// The parts of one piece that a node decodes itself, so that only their codes and scales cross the
/// network.
class PackedParts {
 public:
  /// Fetches parts to an address that stands for the first one's offset.
  using Receive = std::function<void(Parts, std::byte* out)>;

  explicit PackedParts(const Index& index) : index_(index) {}

  /// Takes a part of quantised weights, unless the origin had better decode it.
  bool add(const Part& part);

  /// Fetches what they all need at once, and writes them. `out` stands for `first_offset`.
  void decode(const Receive& receive, std::uint64_t first_offset, std::byte* out) const;

 private:
  struct Read {
    Box box;
    /// In the buffer that is fetched.
    std::uint64_t offset;
  };
  using Reads = std::multimap<const Entry*, Read>;

  const Index& index_;
  std::vector<std::pair<Part, Reads>> parts_;
  std::uint64_t bytes_ = 0;
};

}  // namespace tensord
