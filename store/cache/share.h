// How results get to a worker that can map them. Those for any other go through stream.h.
#pragma once

#include <vector>

#include "store/cache/cache.h"

namespace tensord {

/// What a request takes for each result beyond its plan, in the lists that lead to a segment or a
/// reply.
inline constexpr std::uint64_t kBytesPerResult = 256;

/// Where a worker finds a result: in a segment, in a direct file or, if it is empty, nowhere.
struct Place {
  Placement placement{};
  const MappedFile* file = nullptr;
};

/// A place for each of `plans`. It builds what the cache lacks, and reads in what is direct.
std::vector<Place> share(const std::shared_ptr<const Snapshot>& snapshot, Cache& cache,
                         const std::vector<Plan>& plans, Use use, const Monitor& monitor);

/// The same on a GPU. Throws a GpuError if the worker had better upload a copy of its own, for
/// which it has then made way. Unless it `may_build`, the results must be there already, and the
/// worker is taken to want a copy of them.
std::vector<Place> share_on_gpu(const std::shared_ptr<const Snapshot>& snapshot, Cache& cache,
                                const std::vector<Plan>& plans, Use use, const Monitor& monitor,
                                Home home, bool may_build);

/// What the results take in the cache, where aliases and direct ones take nothing.
std::uint64_t cached_size(const Snapshot& snapshot, const std::vector<Plan>& plans);

/// Does what share does, for workers that come later. Returns the size of the results.
std::uint64_t warm(const std::shared_ptr<const Snapshot>& snapshot, Cache& cache,
                   const std::vector<Plan>& plans, const Monitor& monitor);

}  // namespace tensord
