#pragma once

#include <functional>

#include "store/base/extent.h"
#include "store/plan/plan.h"

namespace tensord {

/// What fill() reads of one stored tensor.
struct InputRange {
  const Entry* entry;
  /// From the first byte to the last. Empty if an unpacker supplies them.
  FileRange range;
  /// About how many stored bytes that is, gaps aside.
  std::uint64_t bytes;
  /// Whether the gaps are so wide that the bytes are better not read in one sweep.
  bool is_sparse;
};

/// In the order in which fill() first needs them. An entry may come more than once.
void for_each_input(const Part& part, const std::function<void(const InputRange&)>& visit);

}  // namespace tensord
