// A diffusers pipeline: each component's tensors, with its name before theirs.
#pragma once

#include "store/format/format.h"

namespace tensord {

/// `input` is its model_index.json.
Contents read_pipeline(const Input& input, Siblings& siblings);

}  // namespace tensord
