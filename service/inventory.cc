#include "service/inventory.h"

#include <algorithm>

namespace tensord {

std::vector<Stock> take_inventory(const Catalog& catalog, const Pins& pins, const Census& census) {
  std::vector<Stock> all;
  std::map<std::string, std::size_t> places;  // By content key.
  std::map<std::string, std::string> current_versions;
  for (Catalog::Listing& listing : catalog.open_checkpoints()) {
    const Snapshot& snapshot = *listing.opened.snapshot;
    Stock stock{Provenance::of(snapshot), listing.opened.snapshot, listing.is_outdated,
                std::move(listing.aliases)};
    stock.provenance.name = listing.opened.name;
    for (const HolderId holder : listing.holders) stock.holders.try_emplace(holder);
    if (!stock.is_outdated) current_versions[listing.opened.name] = snapshot.version();
    places[snapshot.content_key()] = all.size();
    all.push_back(std::move(stock));
  }
  for (const auto& [key, version] : census.versions) {
    const Provenance& from = *version.provenance;
    const auto [place, is_new] = places.try_emplace(from.name.empty() ? "" : key, all.size());
    if (is_new) {
      const auto current = current_versions.find(from.name);
      const bool is_replaced = current != current_versions.end() && current->second != from.version;
      all.push_back(
          {from.name.empty() ? Provenance{} : from, nullptr, version.is_retired || is_replaced});
    }
    Stock& stock = all[place->second];
    stock.cached_bytes += version.bytes;
    for (const auto& [holder, share] : version.holders) {
      stock.holders[holder].bytes += share.bytes;
      stock.holders[holder].dtypes |= share.dtypes;
    }
  }
  for (const Pins::Listing& listing : pins.list()) {
    const auto place =
        listing.content_key.empty() ? places.end() : places.find(listing.content_key);
    if (place != places.end()) all[place->second].pins.push_back(listing.pin);
  }
  std::ranges::stable_sort(all, {}, [](const Stock& stock) {
    return std::tie(stock.provenance.name, stock.is_outdated);
  });
  return all;
}

}  // namespace tensord
