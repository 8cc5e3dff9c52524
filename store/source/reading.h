#pragma once

#include "store/os/pool.h"
#include "store/source/snapshot.h"
#include "store/source/supply.h"

namespace tensord {

struct ReadingHooks {
  /// Throws unless all that has been read for these targets is of the right version.
  std::function<void(std::span<Target* const> targets)> check;
  /// What to stage for a later read, asked once all of this one is on its way.
  std::function<std::vector<FileRange>()> ahead;
};

/// Carries out `request` with the bytes that `supply` finds.
///
/// The calling thread cuts the targets into pieces, has their bytes read ahead, and completes the
/// targets. The pool's threads decode pieces whose bytes have arrived, so they never wait for the
/// storage. The calling thread decodes too, and so never depends on one being free.
void run_reading(const ReadRequest& request, Supply& supply, const Pool& pool,
                 const ReadingHooks& hooks);

}  // namespace tensord
