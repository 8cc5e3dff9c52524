// PyTorch and NumPy pickle a tensor as a call to a function that would rebuild it. This turns such
// a call into an index entry, without running anything.
#pragma once

#include <functional>
#include <optional>
#include <string_view>
#include <vector>

#include "store/format/pytorch/pickle.h"

namespace tensord::pickle {

/// The data that a pickle's persistent ids refer to.
struct Storages {
  /// Gives the bytes under a key, or throws. Empty if the file has no storages.
  std::function<Region(std::string_view key)> find;
  bool big_endian = false;
  /// Of every storage in the file.
  std::vector<std::string_view> keys{};
};

/// The persistent id ("storage", class, key, device, count[, view]).
struct StorageId {
  /// Nothing if `id` is anything else.
  static std::optional<StorageId> parse(Value id);

  /// Both throw if the class is unknown. The first also does for one that cannot be served.
  DType dtype() const;
  std::int64_t element_bytes() const;

  std::string_view type;
  std::string_view key;
  std::int64_t count = 0;
  /// None, or (key, first element, count).
  Value view;
};

/// A shape or strides, from a tuple, a list or a torch.Size.
Shape integers(Value value);

/// Whether `value` is a tensor, a storage or a NumPy array, of a kind that can be served or not.
bool is_tensor(Value value);

/// The entry, with no name, for a value that is_tensor(). If there can be none, throws the reason.
Entry rebuild(Value value, const Pickle& pickle, const Storages& storages, Budget& budget);

}  // namespace tensord::pickle
