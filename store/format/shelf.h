// A place for what one read set up and the next is likely to want: a decompressor's state, a
// helper process. It keeps them for seconds, so a file that is merely open costs nothing.
#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <string>

namespace tensord::shelf {

inline constexpr std::chrono::seconds kLife{3};
inline constexpr std::uint64_t kCapacityBytes = 512 << 20;

/// Keeps `thing` for kLife, or until newer things need its `bytes`. Keys may repeat.
/// A forked child starts with an empty shelf: it destroys its copies.
void put(std::string key, std::shared_ptr<void> thing, std::uint64_t bytes);

std::shared_ptr<void> take_any(const std::string& key);

/// Removes and returns the newest thing under `key`, or null.
template <typename Thing>
std::shared_ptr<Thing> take(const std::string& key) {
  return std::static_pointer_cast<Thing>(take_any(key));
}

}  // namespace tensord::shelf
