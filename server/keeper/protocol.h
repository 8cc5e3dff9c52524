// What a daemon and tensord-keeper say to each other, in the frames of store/os/frame.h. A keeper
// outlives many versions of the daemon, so this never changes.
//
// The daemon's first frame is a Greeting. The keeper answers with replies that each have some
// names, joined by colons, and then with an end. Every later frame is a notice of sd_notify(3),
// which gets no answer: FDSTORE=1 with a descriptor, or FDSTOREREMOVE=1, each with FDNAME. The
// keeper closes any other descriptor, which is all that BARRIER=1 asks for.
#pragma once

#include <sys/socket.h>
#include <unistd.h>

#include <cstdint>
#include <string_view>

namespace tensord::keeper {

enum class Greeting : std::uint8_t { wants_files, wants_names };

inline constexpr std::string_view kStore = "FDSTORE=1\nFDPOLL=0\nFDNAME=";
inline constexpr std::string_view kRemove = "FDSTOREREMOVE=1\nFDNAME=";
inline constexpr std::string_view kBarrier = "BARRIER=1";

/// Each side must be able to trust the other with every model, and with what workers are served.
inline bool is_trusted_peer(int socket) {
  ucred peer{};
  socklen_t size = sizeof(peer);
  return getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
         (peer.uid == geteuid() || peer.uid == 0);
}

}  // namespace tensord::keeper
