#pragma once

#include "store/cache/cache.h"
#include "store/cache/content_index.h"
#include "store/source/catalog.h"

namespace tensord {

struct StoreOptions {
  std::vector<std::unique_ptr<Source>> sources;
  /// By default, 80% of the memory that the machine or the cgroup has.
  std::optional<std::uint64_t> budget{};
  /// How many files may stay mapped for checkpoints that nobody has open.
  std::size_t max_idle_files = 1024;
};

/// The catalog and the cache, sized for this process and joined up.
struct Store {
  Store(StoreOptions options, std::function<std::string(HolderId)> describe_holder);

  Cache cache;
  Catalog catalog;
  ContentIndex contents{cache};
};

}  // namespace tensord
