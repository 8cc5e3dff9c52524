#pragma once

#include <cstddef>
#include <map>

namespace tensord {

/// A map whose values are weak pointers. Call prune() after each insertion: it removes the expired
/// entries whenever the map has doubled, so the cost per insertion is constant.
template <typename Map>
class WeakMap : public Map {
 public:
  void prune() {
    if (this->size() <= prune_at_) return;
    std::erase_if(*this, [](const auto& item) { return item.second.expired(); });
    prune_at_ = 2 * this->size();
  }

 private:
  std::size_t prune_at_ = 0;
};

}  // namespace tensord
