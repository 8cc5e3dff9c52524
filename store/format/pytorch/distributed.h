// What torch.distributed.checkpoint saves: .metadata, which is a pickle, and a file for each rank.
// Such a file is a series of archives of torch.save, one for each piece of a tensor.
#pragma once

#include "store/format/format.h"

namespace tensord {

/// Both are for the .metadata.
bool is_distributed(Bytes bytes);
Contents read_distributed(const Input& input, Siblings& siblings);

}  // namespace tensord
