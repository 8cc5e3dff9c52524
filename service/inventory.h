// Which versions the daemon has, and who has which.
#pragma once

#include "service/pins.h"

namespace tensord {

/// A version that is open, that has results in the cache, or both.
struct Stock {
  Provenance provenance;
  /// Null if it is not open.
  std::shared_ptr<const Snapshot> snapshot{};
  bool is_outdated = false;
  std::vector<std::string> aliases{};
  std::vector<Pin> pins{};
  std::uint64_t cached_bytes = 0;
  /// With no bytes for those who only have it open.
  std::map<HolderId, Census::Share> holders{};
};

/// By name. What workers have shared by content is one stock, with none.
std::vector<Stock> take_inventory(const Catalog& catalog, const Pins& pins, const Census& census);

}  // namespace tensord
