// Who holds how much of the cache, as the kernel tells.
#pragma once

#include <chrono>

#include "store/cache/residents.h"

namespace tensord {

struct Census {
  std::uint64_t huge_bytes = 0;
  std::uint64_t held_bytes = 0;
  /// What private copies for each holder would take, beyond the one shared copy.
  std::uint64_t saved_bytes = 0;
  std::map<HolderId, std::uint64_t> bytes_by_holder;
  std::map<std::string, std::uint64_t> bytes_by_version;
  /// Whether `saved_bytes` and `bytes_by_holder` come from a sample of the segments.
  bool is_estimate = false;
};

/// Each hold costs two system calls. Once they have taken `patience`, the rest are estimated.
Census take_census(std::vector<Residents::Sighting> segments, std::chrono::milliseconds patience);

}  // namespace tensord
