#include "store/cache/store.h"

#include "store/os/machine.h"

namespace tensord {
namespace {

// Of the descriptors, segments may take half and idle checkpoints a quarter, at two for each file.
// The rest are for connections and for what they have open.
CacheOptions cache_options(const StoreOptions& options,
                           std::function<std::string(HolderId)> describe_holder) {
  const MemoryGauge gauge;
  return {.budget = options.budget ? *options.budget : gauge.read().default_budget(),
          .max_segments = descriptor_limit() / 2,
          .spare_memory = [gauge] { return gauge.read().spare(); },
          .describe_holder = std::move(describe_holder)};
}

}  // namespace

Store::Store(StoreOptions options, std::function<std::string(HolderId)> describe_holder)
    : cache(cache_options(options, std::move(describe_holder))),
      catalog(std::move(options.sources),
              std::min<std::size_t>(options.max_idle_files, descriptor_limit() / 8),
              [this](const std::string& version) { cache.retire(version); }) {}

}  // namespace tensord
