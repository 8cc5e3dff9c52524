#include "store/base/unique_id.h"

#include <atomic>
#include <random>

namespace tensord {

std::uint64_t unique_id() {
  static std::atomic<std::uint64_t> next = [] {
    std::random_device entropy;
    return std::uint64_t{entropy()} << 32 | entropy();
  }();
  return ++next;
}

}  // namespace tensord
