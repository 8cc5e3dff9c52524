// A process-wide cache of things that are expensive to set up and that the next read is likely to
// need again, such as a decompressor's state or an HDF5 helper process. A reader takes a thing off
// the shelf, uses it, and puts it back. Whatever stays unused for a few seconds is destroyed, so a
// file that is open but idle costs nothing.
#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <string>

#include "store/os/ledger.h"

namespace tensord::shelf {

inline constexpr std::chrono::seconds kLife{3};
inline constexpr std::uint64_t kCapacityBytes = 512 << 20;

/// Keeps `thing`, which has a reservation of `size`, for kLife. The oldest things go sooner if the
/// shelf passes its capacity. Several things may have one key. A forked child starts with an empty
/// shelf.
void put(std::string key, std::shared_ptr<void> thing, Amount size);

/// As in Reclaimer.
Amount reclaim(Amount wanted, bool is_trial);

/// As take, for a thing of any type.
std::shared_ptr<void> take_any(const std::string& key);

/// Removes and returns the newest thing under `key`, or null.
template <typename Thing>
std::shared_ptr<Thing> take(const std::string& key) {
  return std::static_pointer_cast<Thing>(take_any(key));
}

}  // namespace tensord::shelf
