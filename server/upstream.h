#pragma once

#include <memory>

#include "store/snapshot.h"
#include "tensord/options.h"

namespace tensord {

/// Another daemon's checkpoints, as a source. It connects when it is first asked for one.
std::unique_ptr<Source> make_upstream(const ConnectOptions& origin);

}  // namespace tensord
