// systemd's notification protocol is single datagrams and a few variables, so it is written here
// rather than by linking libsystemd and its five dependencies.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "store/os/fd.h"

namespace tensord {

/// A descriptor in a store, under the name that it was given there.
using NamedFile = std::pair<std::string, Fd>;

/// A socket for notices, on which a send waits for a second at most. Empty unless this process runs
/// as a service, and somebody listens.
Fd connect_to_systemd();

/// Sends a notice such as "READY=1", with `file` unless that is negative. Returns whether it went.
bool send_notice(const Fd& socket, std::string_view text, int file = -1);

inline void notify_systemd(std::string_view text) { send_notice(connect_to_systemd(), text); }

/// What systemd has handed back of its store. Call it once, before any thread starts.
std::vector<NamedFile> take_from_systemd();

}  // namespace tensord
