#pragma once

#include <string_view>

namespace tensord {

/// Tells systemd of a state, such as "READY=1", if the daemon runs as a service of Type=notify.
void notify_systemd(std::string_view state);

}  // namespace tensord
