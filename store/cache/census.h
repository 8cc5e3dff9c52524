// Who holds how much of the cache, as the kernel tells.
#pragma once

#include <chrono>

#include "store/cache/residents.h"

namespace tensord {

struct Census {
  struct Share {
    std::uint64_t bytes = 0;
    DTypeSet dtypes{};
  };

  struct Version {
    std::shared_ptr<const Provenance> provenance;
    bool is_retired = false;
    std::uint64_t bytes = 0;
    std::map<HolderId, Share> holders{};
  };

  std::map<HolderId, std::uint64_t> bytes_by_holder() const;

  std::uint64_t huge_bytes = 0;
  std::uint64_t held_bytes = 0;
  /// What private copies for each holder would take, beyond the one shared copy.
  std::uint64_t saved_bytes = 0;
  std::map<std::string, Version> versions;  ///< By content key.
  /// Whether `saved_bytes` and the holders come from a sample of the segments.
  bool is_estimate = false;
};

/// Each hold costs two system calls. Once they have taken `patience`, the holders of only one
/// segment of each version are counted, and the rest are estimated.
Census take_census(std::vector<Residents::Sighting> segments, std::chrono::milliseconds patience);

}  // namespace tensord
