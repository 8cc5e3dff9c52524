#pragma once

#include <sys/types.h>

#include <optional>

#include "service/service.h"

namespace tensord {

/// Answers calls on a connected Unix socket until the peer leaves or breaks the protocol.
/// Admits the daemon's user and root, as administrators, and members of `group`.
void serve_connection(int socket, Service& service, std::optional<gid_t> group);

/// Tells a peer why it is about to be disconnected, without waiting for it.
void turn_away(int socket, const Error& error);

}  // namespace tensord
