#pragma once

#include "store/format/format.h"

namespace tensord {

bool is_gguf(Bytes bytes);

/// If the model is split over several files, opening any of them reads them all.
Contents read_gguf(const Input& input, Siblings& siblings);

}  // namespace tensord
