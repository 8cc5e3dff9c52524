#pragma once

#include "server/config.h"

namespace tensord {

/// The GPUs that --gpu names, and without that none, with the driver untouched. Throws if one is
/// not there. A daemon on demand goes on without GPUs, and starts each only when a worker asks for
/// it.
Cache::Gpus open_gpus(const Config& config);

}  // namespace tensord
