#pragma once

#include "server/config.h"

namespace tensord {

/// Serves until SIGTERM or SIGINT. Throws if it cannot start.
void run_daemon(const Config& config);

}  // namespace tensord
