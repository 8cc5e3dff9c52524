// The heavy and the awkward things that users do, for the soak to mix in.
#pragma once

#include <map>
#include <optional>
#include <random>

#include "tests/support/daemon.h"
#include "tests/support/faulty_mount.h"

namespace tensord::test {

/// The files that the chores use.
struct Workshop {
  Workshop();

  /// The daemon's roots.
  Words roots() const;

  const TempDir folder;
  /// Empty without FUSE.
  std::optional<FaultyMount> mount;
  /// The digest of each sample of a format, as an embedded store reads it.
  std::map<std::string, std::string> digests;
};

struct Errand {
  const Workshop& workshop;
  const Daemon& daemon;
  std::mt19937& random;
};

/// It throws if a byte is wrong, or with the daemon's error. It must run in a process of its own.
struct Chore {
  const char* name;
  void (*run)(const Errand&);
};

std::span<const Chore> chores();

/// No call may take this long.
CallOptions patiently();

}  // namespace tensord::test
