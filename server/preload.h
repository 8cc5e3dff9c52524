#pragma once

#include "service/service.h"

namespace tensord {

/// Builds the checkpoints of --preload, and leaves in `waiting` those that would fit if others did
/// not have the memory now. That is no reason to exit, and be started again and again. Any other
/// failure is thrown if `is_strict`, and else logged.
void preload(Service& service, std::vector<Pin>& waiting, const Poll& poll, bool is_strict);

}  // namespace tensord
