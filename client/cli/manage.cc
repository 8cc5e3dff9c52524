// The commands that change what the daemon keeps.
#include <fmt/core.h>

#include <numeric>

#include "client/cli/commands.h"
#include "client/cli/output.h"
#include "store/base/text.h"
#include "store/source/hub.h"

namespace tensord::cli {
namespace {

/// For a call that takes no variant.
std::string name_of(const Context& context) {
  return context.arguments.variant.empty() ? context.arguments.checkpoint : context.open().path();
}

void free_with(const Context& context, decltype(&Client::evict) action) {
  // The checkpoint is closed again before the action, because while open it holds the memory to be
  // freed.
  const std::string name = name_of(context);
  const std::uint64_t bytes = (context.client.*action)(name, context.call);
  context.report({{"freed_bytes", bytes}}, "freed " + human_bytes(bytes));
}

}  // namespace

void load(const Context& context) {
  const std::string& alias = context.arguments.name;
  const Checkpoint checkpoint = context.client.load(context.open().path(), alias, context.call);
  const std::size_t count = checkpoint.names(context.call).size();
  const std::string id = hub_id(checkpoint.path());
  context.report({{"checkpoint", checkpoint.path()},
                  {"alias", alias},
                  {"version", checkpoint.version()},
                  {"tensors", count}},
                 fmt::format("loaded {}{}: {} tensors, version {}",
                             printable(id.empty() ? checkpoint.path() : id),
                             alias.empty() ? "" : " as " + quote(alias), with_commas(count),
                             checkpoint.version()));
}

void unload(const Context& context) { free_with(context, &Client::unload); }

void evict(const Context& context) { free_with(context, &Client::evict); }

void warm(const Context& context) {
  const auto start = std::chrono::steady_clock::now();
  const Checkpoint checkpoint = context.open();
  context.check_globs(checkpoint);
  std::vector<std::int64_t> ranks = context.arguments.ranks;
  if (ranks.empty()) {
    ranks.resize(context.arguments.world_size);
    std::iota(ranks.begin(), ranks.end(), 0);
  }
  std::uint64_t bytes = 0;
  for (const std::int64_t rank : ranks) {
    Filter filter = context.arguments.filter;
    for (ShardRule& rule : filter.shards)
      rule.shard = {rule.shard.dim, rank, context.arguments.world_size};
    ProgressBar bar(filter.shards.empty() ? "warming" : fmt::format("warming rank {}", rank));
    bytes += checkpoint.warm(
        filter, [&](auto done, auto total) { bar.update(done, total); }, context.call);
  }
  const double seconds =
      std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  context.report({{"bytes", bytes}, {"seconds", seconds}},
                 fmt::format("warmed {} in {:.2f} s", human_bytes(bytes), seconds));
}

void pin(const Context& context) {
  const std::uint64_t bytes = [&] {
    ProgressBar bar("pinning");
    CallOptions call = context.call;
    call.on_wait = [&] { bar.tick(); };
    return context.client.pin(name_of(context), context.arguments.filter.dtype, call);
  }();
  context.report({{"bytes", bytes}}, "pinned " + human_bytes(bytes));
}

void unpin(const Context& context) {
  context.client.unpin(name_of(context), context.call);
  context.report(Json::object(), "unpinned " + printable(context.arguments.checkpoint));
}

void reload(const Context& context) {
  const std::vector<std::string> warnings = context.client.reload(context.call);
  std::string text = "reloaded";
  for (const std::string& warning : warnings) text += "\n" + printable(warning);
  context.report({{"warnings", warnings}}, text);
}

}  // namespace tensord::cli
