#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "tensord/export.h"

namespace tensord {

/// Python's `start:stop:step`. The step is positive.
struct Range {
  std::optional<std::int64_t> start{};
  std::optional<std::int64_t> stop{};
  std::int64_t step = 1;
};

/// Python's `...`: as many whole dimensions as it takes.
struct Ellipsis {};

/// NumPy's basic indexing: `Slice{Range{0, 4}, Ellipsis{}, -1}` is `[0:4, ..., -1]`.
/// An empty slice is the whole tensor.
using Slice = std::vector<std::variant<std::int64_t, Range, Ellipsis>>;

/// Reads a slice as Python writes it between brackets, such as "0:4, ::2".
TENSORD_API Slice parse_slice(std::string_view text);
TENSORD_API std::string to_string(const Slice& slice);

/// One rank's share of a tensor that is split along `dim`.
///
/// As in PyTorch's DTensor, each rank takes ceil(size / world_size) until none is left, so the
/// last ranks may get less, or nothing.
struct Shard {
  std::int64_t dim = 0;
  std::int64_t rank = 0;
  std::int64_t world_size = 1;
  /// A run of this many indices, such as an attention head, is never split.
  std::int64_t unit = 1;
  /// The sizes of the matrices that are fused along `dim`, such as Q, K and V. Each is split by
  /// itself, and the rank's shares are joined in order.
  std::vector<std::int64_t> sections{};
};

}  // namespace tensord
