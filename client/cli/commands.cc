// What the commands share.
#include "client/cli/commands.h"

#include <fmt/core.h>

#include "store/base/text.h"

namespace tensord::cli {

Checkpoint Context::open() const {
  return client.open(arguments.checkpoint, {arguments.version, call, arguments.variant});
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
