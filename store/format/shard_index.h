// A JSON file whose "weight_map" says which file holds each tensor or, for Keras, each group.
#pragma once

#include "store/format/format.h"

namespace tensord {

bool is_shard_index(Bytes bytes);
Contents read_shard_index(const Input& input, Siblings& siblings);

}  // namespace tensord
