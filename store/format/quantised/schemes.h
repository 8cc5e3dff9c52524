// Finds the weights that a checkpoint stores as codes and scales, in the schemes of Hugging Face's
// quantised models.
#pragma once

#include "store/format/index.h"
#include "store/format/quantised/settings.h"

namespace tensord {

/// Whether any tensor has a dtype that codes are stored in. If none has, no settings need be read.
bool may_have_codes(const Index& index);

/// A weight that cannot be decoded is there too, with the reason. `files` are by number.
std::vector<Weight> find_weights(const Index& index, const QuantisationSettings& settings,
                                 std::span<const Bytes> files);

}  // namespace tensord
