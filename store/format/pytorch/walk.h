#pragma once

#include <string>
#include <vector>

#include "store/format/pytorch/pickle.h"
#include "store/format/pytorch/rebuild.h"

namespace tensord::pickle {

struct Named {
  std::string name;
  Value value;
};

/// Adds all in `pickle` that is or may hold a tensor to `contents`, as an entry or as skipped. Its
/// name is the keys, indices and attributes that lead to it from one of `roots`, joined with dots.
void list_tensors(const Pickle& pickle, const std::vector<Named>& roots, const Storages& storages,
                  Budget& budget, Contents& contents);

}  // namespace tensord::pickle
