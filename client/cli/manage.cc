// The commands that change what the daemon keeps.
#include <fmt/core.h>

#include "client/cli/commands.h"
#include "client/cli/output.h"
#include "store/base/text.h"
#include "store/source/hub.h"

namespace tensord::cli {
namespace {

void free_with(const Context& context, decltype(&Client::evict) action) {
  // The checkpoint is closed again before the action, because while open it holds the memory to be
  // freed.
  const Arguments& arguments = context.arguments;
  const std::string name = arguments.variant.empty() ? arguments.checkpoint : context.open().path();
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
  const std::uint64_t bytes = [&] {
    ProgressBar bar("warming");
    return context.open().warm(
        context.arguments.filter, [&](auto done, auto total) { bar.update(done, total); },
        context.call);
  }();
  const double seconds =
      std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  context.report({{"bytes", bytes}, {"seconds", seconds}},
                 fmt::format("warmed {} in {:.2f} s", human_bytes(bytes), seconds));
}

}  // namespace tensord::cli
