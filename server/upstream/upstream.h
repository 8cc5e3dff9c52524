#pragma once

#include <chrono>
#include <memory>

#include "store/source/snapshot.h"
#include "tensord/options.h"

namespace tensord {

/// Whether the cache has results under a content key.
using HasResults = std::function<bool(const std::string& key)>;

/// Another daemon's checkpoints, as a source. It connects when it is first asked for one, and a
/// request waits up to `timeout` for that daemon to come within reach.
std::unique_ptr<Source> make_upstream(const ConnectOptions& origin, std::chrono::seconds timeout,
                                      HasResults has_results);

}  // namespace tensord
