#pragma once

#include "store/cache/cache.h"
#include "store/cache/content_index.h"
#include "store/source/catalog.h"

namespace tensord {

struct StoreOptions {
  std::vector<std::unique_ptr<Source>> sources;
  /// How many files may stay mapped for checkpoints that nobody has open.
  std::size_t max_idle_files = 1024;
  /// Where segments and holds go, to outlive the store. It may be null.
  std::shared_ptr<Depot> depot{};
  Cache::Gpus gpus{};
};

/// The catalog and the cache, joined to each other and to the ledger.
struct Store {
  Store(StoreOptions options, const DescribeHolder& describe_holder);

  const std::shared_ptr<Depot> depot;
  Cache cache;
  Catalog catalog;
  ContentIndex contents{cache};

 private:
  const std::shared_ptr<void> shelf_reclaimer_;
};

}  // namespace tensord
