// What the ledger says when it refuses: what is missing, what has it, and what to do.
#include <algorithm>
#include <numeric>

#include "store/base/fail.h"
#include "store/base/text.h"
#include "store/os/ledger.h"

namespace tensord {
namespace {

constexpr std::array<std::string_view, kExpenseNames.size()> kPurposes{
    "shared memory", "open checkpoints", "connections", "requests",
    "reading ahead", "buffers",          "decoders"};

std::string size_text(std::int64_t bytes) { return human_bytes(std::max<std::int64_t>(bytes, 0)); }

}  // namespace

std::string Ledger::holders_of(Expense kind) {
  const std::shared_lock lock(reclaimers_mutex_);
  for (const Reclaimer& reclaimer : reclaimers_) {
    if (reclaimer.kind != kind || !reclaimer.describe_holders) continue;
    if (const std::string who = reclaimer.describe_holders(); !who.empty()) return " (" + who + ")";
  }
  return "";
}

void Ledger::refuse(Expense kind, Amount wanted, const Search& search) {
  const Lack& lack = search.lack;
  Lock lock(mutex_);
  ++refusals_;
  std::array<Amount, kExpenseNames.size()> used;
  std::ranges::transform(accounts_, used.begin(), &Account::used);
  const std::int64_t budget = ceiling();
  const std::int64_t limit = descriptor_limit_;
  lock.unlock();

  const Amount held = used[0] - search.idle;
  if (lack.of_budget.bytes > 0) {
    fail(ErrorCode::out_of_memory,
         "the request needs {} more of shared memory, but the budget is {}, and {} is held{}. "
         "Release tensors, raise --cache-size, or serve the stored dtype without a copy with "
         "--direct.",
         size_text(wanted.bytes), size_text(budget), size_text(held.bytes),
         holders_of(Expense::segments));
  }
  if (lack.of_budget.descriptors > 0) {
    fail(ErrorCode::limit,
         "{} segments are held{}, and the limit on descriptors allows {}. Ask for shards in "
         "batches, or raise the daemon's ulimit -n.",
         held.descriptors, holders_of(Expense::segments), limit / 2);
  }

  const bool lacks_bytes = lack.overall.bytes > 0;
  const auto share = [&](std::size_t i) {
    return lacks_bytes ? used[i].bytes : used[i].descriptors;
  };
  std::vector<std::size_t> kinds(used.size());
  std::iota(kinds.begin(), kinds.end(), 0);
  std::ranges::sort(kinds, std::greater(), share);
  std::string uses;
  for (const std::size_t i : kinds) {
    if (share(i) == 0 || share(i) < share(kinds[0]) / 20) break;
    uses += fmt::format("{} {} for {}{}", uses.empty() ? " The daemon has" : ",",
                        lacks_bytes ? size_text(share(i)) : with_commas(share(i)), kPurposes[i],
                        i == kinds[0] ? holders_of(static_cast<Expense>(i)) : "");
  }
  if (!uses.empty()) uses += '.';
  const std::string_view purpose = kPurposes[static_cast<std::size_t>(kind)];
  if (!lacks_bytes) {
    fail(ErrorCode::limit,
         "the daemon has no descriptors left for {}, of its limit of {}.{} Close checkpoints, or "
         "raise its ulimit -n.",
         purpose, with_commas(limit), uses);
  }
  fail(ErrorCode::out_of_memory,
       "the request needs {} more for {}, but the machine can spare {}.{} Release tensors, or "
       "give the daemon more memory.",
       size_text(wanted.bytes), purpose, size_text(wanted.bytes - lack.overall.bytes), uses);
}

}  // namespace tensord
