// A sweeper thread runs exactly while the shelf holds something. Things are destroyed outside the
// lock, because ending a process takes time.
#include "store/format/shelf.h"

#include <pthread.h>

#include <algorithm>
#include <list>
#include <mutex>
#include <thread>

namespace tensord::shelf {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::size_t kMaxItems = 64;

struct Item {
  std::string key;
  std::shared_ptr<void> thing;
  Amount size;
  Clock::time_point expiry;
};

struct Shelf {
  std::mutex mutex;
  std::list<Item> items;  // Newest first.
  bool has_sweeper = false;

  /// Removes the items that are too old, or past the capacity.
  std::list<Item> remove_excess() {
    const auto now = Clock::now();
    std::uint64_t bytes = 0;
    std::size_t count = 0;
    const auto first = std::ranges::find_if(items, [&](const Item& item) {
      return item.expiry <= now || (bytes += item.size.bytes) > kCapacityBytes ||
             ++count > kMaxItems;
    });
    std::list<Item> excess;
    excess.splice(excess.end(), items, first, items.end());
    return excess;
  }
};

/// Never destroyed, because the sweeper may outlive main().
Shelf& instance() {
  static Shelf* const shelf = [] {
    ledger();  // Its handlers must come first, because the child's here ends reservations.
    pthread_atfork([] { instance().mutex.lock(); }, [] { instance().mutex.unlock(); },
                   [] {
                     instance().has_sweeper = false;
                     instance().items.clear();
                     instance().mutex.unlock();
                   });
    return new Shelf;
  }();
  return *shelf;
}

void sweep() {
  Shelf& shelf = instance();
  for (bool more = true; more;) {
    std::this_thread::sleep_for(std::chrono::milliseconds(250));
    std::list<Item> expired;
    const std::lock_guard lock(shelf.mutex);
    expired = shelf.remove_excess();
    more = shelf.has_sweeper = !shelf.items.empty();
  }
}

}  // namespace

void put(std::string key, std::shared_ptr<void> thing, Amount size) {
  Shelf& shelf = instance();
  std::list<Item> evicted;
  const std::lock_guard lock(shelf.mutex);
  if (!shelf.has_sweeper) std::thread(sweep).detach();
  shelf.has_sweeper = true;
  shelf.items.push_front({std::move(key), std::move(thing), size, Clock::now() + kLife});
  evicted = shelf.remove_excess();
}

Amount reclaim(Amount wanted, bool is_trial) {
  Shelf& shelf = instance();
  std::list<Item> evicted;
  const std::lock_guard lock(shelf.mutex);
  Amount freed;
  auto first = shelf.items.end();
  while (first != shelf.items.begin() && (wanted - freed).has_any()) freed += (--first)->size;
  if (!is_trial) evicted.splice(evicted.end(), shelf.items, first, shelf.items.end());
  return freed;
}

std::shared_ptr<void> take_any(const std::string& key) {
  Shelf& shelf = instance();
  const std::lock_guard lock(shelf.mutex);
  const auto found = std::ranges::find(shelf.items, key, &Item::key);
  if (found == shelf.items.end()) return nullptr;
  std::shared_ptr<void> thing = std::move(found->thing);
  shelf.items.erase(found);
  return thing;
}

}  // namespace tensord::shelf
