#pragma once

#include <functional>
#include <string>

namespace tensord {

/// Runs `action` with what the daemon calls the checkpoint that a worker calls `name`.
///
/// A path that exists in this process means that very file, and never another that the daemon has
/// under the same name. But a folder with no weights in it, such as one of config files, does not
/// hide the daemon's. Any other name goes to the daemon as it is.
void with_daemons_name(const std::string& name,
                       const std::function<void(const std::string&)>& action);

}  // namespace tensord
