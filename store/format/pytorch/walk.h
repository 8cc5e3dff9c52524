#pragma once

#include <string>

#include "store/format/pytorch/pickle.h"
#include "store/format/pytorch/rebuild.h"

namespace tensord::pickle {

/// Adds each tensor that `value` is or holds to `contents`, as an entry or as skipped. Its name is
/// the keys, indices and attributes that lead to it from `prefix`, joined with dots.
void list_tensors(const Pickle& pickle, Value value, const std::string& prefix,
                  const Storages& storages, Budget& budget, Contents& contents);

}  // namespace tensord::pickle
