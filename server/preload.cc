#include "server/preload.h"

#include "server/log.h"
#include "store/base/fail.h"
#include "store/base/text.h"
#include "store/cache/share.h"

namespace tensord {

void preload(Service& service, std::vector<Pin>& waiting, const Poll& poll, bool is_strict) {
  const PollScope scope(poll);
  Store& store = service.store();
  std::uint64_t total = 0;
  std::erase_if(waiting, [&](const Pin& each) {
    try {
      const Opened opened = store.catalog.open(each.checkpoint, "", {poll});
      store.catalog.load(opened);
      const std::vector<Plan> plans = make_plans(opened.snapshot->index(), {.dtype = each.dtype});
      const std::uint64_t bytes = cached_size(*opened.snapshot, plans);
      if ((total += bytes) > ledger().largest_budget()) {
        fail(ErrorCode::invalid_argument,
             "the checkpoints to --preload need {} or more, but the budget is {}. Raise "
             "--cache-size.",
             human_bytes(total), human_bytes(ledger().largest_budget()));
      }
      warm(opened.snapshot, store.cache, plans, {poll});
      log(Level::info, fmt::format("preloaded {}: {}", quote(each.checkpoint), human_bytes(bytes)));
      return true;
    } catch (const Error& error) {
      const bool may_fit = error.code() == ErrorCode::out_of_memory;
      if (error.code() == ErrorCode::cancelled || (is_strict && !may_fit)) throw;
      log(is_strict || !may_fit ? Level::warn : Level::debug,
          fmt::format("cannot preload {}{}: {}", quote(each.checkpoint),
                      may_fit ? " until memory is free" : "", error.what()));
      return !may_fit;
    }
  });
}

}  // namespace tensord
