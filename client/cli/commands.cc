// What the commands share.
#include "client/cli/commands.h"

#include <fmt/core.h>

#include <algorithm>

#include "store/base/suggest.h"
#include "store/base/text.h"

namespace tensord::cli {

Checkpoint Context::open() const {
  return client.open(arguments.checkpoint, {arguments.version, call, arguments.variant});
}

void check_glob(const std::string& glob, const Checkpoint& checkpoint, const CallOptions& call) {
  const auto hit = [&](const std::string& name) { return matches(glob, name); };
  if (std::ranges::any_of(checkpoint.names(call), hit) ||
      std::ranges::any_of(checkpoint.skipped(call), hit, &Skipped::name) ||
      std::ranges::any_of(checkpoint.quantised(call), hit, &QuantisedWeight::name)) {
    return;
  }
  Suggestions nearest(glob);
  for (const std::string& name : checkpoint.names(call)) nearest.consider(name);
  fail(ErrorCode::tensor_not_found, "no tensor matches {}, which must cover a whole name{}{}",
       quote(glob), checkpoint.names(call).empty() ? "" : ". The nearest names: ", nearest.text());
}

void Context::check_globs(const Checkpoint& checkpoint) const {
  const Filter& filter = arguments.filter;
  for (const std::string& glob : filter.include) check_glob(glob, checkpoint, call);
  for (const std::string& glob : filter.exclude) check_glob(glob, checkpoint, call);
  for (const ShardRule& rule : filter.shards) check_glob(rule.glob, checkpoint, call);
}

void Context::report(const Json& json, const std::string& text) const {
  arguments.json ? print(json) : fmt::print("{}\n", text);
}

// Escaping all but ASCII keeps control characters in names away from the terminal.
void print(const Json& json) {
  fmt::print("{}\n", json.dump(-1, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace));
}

Json to_json(const TensorInfo& tensor) {
  Json json{{"name", tensor.name}, {"dtype", to_string(tensor.dtype)}, {"shape", tensor.shape}};
  if (!tensor.alias_of.empty()) json["alias_of"] = tensor.alias_of;
  return json;
}

Json to_json(const std::vector<Skipped>& skipped) {
  Json all = Json::array();
  for (const Skipped& entry : skipped)
    all.push_back({{"name", entry.name}, {"reason", entry.reason}});
  return all;
}

void warn_of_skipped(const std::vector<Skipped>& skipped) {
  for (const Skipped& entry : skipped) {
    fmt::print(stderr, "skipped {}: {}\n", quote(entry.name), printable(entry.reason));
  }
}

}  // namespace tensord::cli
