#include "store/cache/store.h"

#include "store/format/shelf.h"

namespace tensord {

// Idle checkpoints may keep a quarter of the descriptors, at two for each file.
Store::Store(StoreOptions options, const DescribeHolder& describe_holder)
    : depot(std::move(options.depot)),
      cache(ledger(), describe_holder, depot.get(), std::move(options.gpus)),
      catalog(
          std::move(options.sources),
          std::min<std::size_t>(options.max_idle_files, descriptor_limit() / 8),
          [this](const std::string& version) { cache.retire(version); }, describe_holder,
          depot.get()),
      shelf_reclaimer_(ledger().add({Expense::decoders, shelf::reclaim})) {}

}  // namespace tensord
