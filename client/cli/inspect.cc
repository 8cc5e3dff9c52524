// The commands that show checkpoints and the daemon's state, and change nothing.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include "client/cli/commands.h"
#include "client/cli/output.h"
#include "store/base/text.h"

namespace tensord::cli {
namespace {

void list_checkpoints(const Context& context) {
  const std::vector<std::string> names = context.client.checkpoints(context.call);
  if (context.arguments.json) return print({{"checkpoints", names}});
  if (names.empty())
    fmt::print(stderr, "The roots hold no file that is named like a checkpoint.\n");
  for (const std::string& name : names) fmt::print("{}\n", printable(name));
}

void print_tensors(const Checkpoint& checkpoint, const std::vector<TensorInfo>& tensors,
                   const std::vector<Skipped>& skipped) {
  Table table({"NAME", "DTYPE", "SHAPE", ">SIZE", ""});
  std::uint64_t total = 0;
  for (const TensorInfo& tensor : tensors) {
    const std::uint64_t bytes = tensor.bytes();
    total += tensor.alias_of.empty() ? bytes : 0;
    table.add({tensor.name, std::string(to_string(tensor.dtype)), shape_text(tensor.shape),
               human_bytes(bytes), tensor.alias_of.empty() ? "" : "alias of " + tensor.alias_of});
  }
  if (!tensors.empty()) table.print();
  for (const Skipped& entry : skipped) {
    fmt::print("skipped {}: {}\n", quote(entry.name), printable(entry.reason));
  }
  const std::string count = checkpoint.tensors().empty() ? "no tensors"
                            : tensors.size() == 1        ? "1 tensor"
                                                         : with_commas(tensors.size()) + " tensors";
  fmt::print("{}, {}, {}, version {}\n", count, human_bytes(total), checkpoint.format(),
             checkpoint.version());
}

}  // namespace

void list(const Context& context) {
  if (context.arguments.checkpoint.empty()) return list_checkpoints(context);
  const Checkpoint checkpoint = context.open();
  std::vector<TensorInfo> tensors = checkpoint.tensors(context.call);
  std::vector<Skipped> skipped = checkpoint.skipped();
  if (const std::string& glob = context.arguments.name; !glob.empty()) {
    const auto is_other = [&](const auto& entry) { return !matches(glob, entry.name); };
    std::erase_if(tensors, is_other);
    std::erase_if(skipped, is_other);
  }
  if (!context.arguments.json) return print_tensors(checkpoint, tensors, skipped);
  Json listed = Json::array();
  for (const TensorInfo& tensor : tensors) listed.push_back(to_json(tensor));
  Json json{{"checkpoint", checkpoint.path()},
            {"version", checkpoint.version()},
            {"format", checkpoint.format()},
            {"metadata", nlohmann::json(checkpoint.metadata(context.call))},
            {"skipped", to_json(skipped)}};
  json["tensors"] = std::move(listed);
  print(json);
}

void list_files(const Context& context) {
  Json all = Json::array();
  Table table({"CHECKPOINT", "FORMAT", ">SIZE", ">TENSORS", ">RESIDENT", ">DECODED", ">CLIENTS",
               "ALIASES"});
  for (const LoadedFile& file : context.client.files(context.call)) {
    all.push_back({{"checkpoint", file.path},
                   {"hub_id", file.hub_id},
                   {"version", file.version},
                   {"format", file.format},
                   {"aliases", file.aliases},
                   {"size", file.size},
                   {"tensors", file.tensors},
                   {"resident_bytes", file.resident_bytes},
                   {"decoded_bytes", file.decoded_bytes},
                   {"clients", file.clients}});
    table.add({file.hub_id.empty() ? file.path : file.hub_id, file.format, human_bytes(file.size),
               with_commas(file.tensors), human_bytes(file.resident_bytes),
               human_bytes(file.decoded_bytes), with_commas(file.clients),
               fmt::format("{}", fmt::join(file.aliases, ", "))});
  }
  context.arguments.json ? print({{"files", all}}) : table.print();
}

void list_clients(const Context& context) {
  Json all = Json::array();
  Table table({"CLIENT", "TRANSPORT", ">CONNECTIONS", ">REQUESTS", ">SERVED", ">HELD"});
  for (const ClientInfo& client : context.client.clients(context.call)) {
    all.push_back({{"name", client.name},
                   {"transport", client.transport},
                   {"pid", client.pid},
                   {"connections", client.connections},
                   {"requests", client.requests},
                   {"served_bytes", client.served_bytes},
                   {"held_bytes", client.held_bytes}});
    table.add({client.name, client.transport, with_commas(client.connections),
               with_commas(client.requests), human_bytes(client.served_bytes),
               human_bytes(client.held_bytes)});
  }
  context.arguments.json ? print({{"clients", all}}) : table.print();
}

void show_stats(const Context& context) {
  Json all = Json::object();
  Table table({"STAT", ">VALUE"});
  for (const auto& [name, value] : context.client.stats(context.call)) {
    all[name] = value;
    table.add(
        {name, name.find("bytes") != std::string::npos ? human_bytes(value) : with_commas(value)});
  }
  context.arguments.json ? print(all) : table.print();
}

}  // namespace tensord::cli
