// The commands that show checkpoints and the daemon's state, and change nothing.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include "client/cli/commands.h"
#include "client/cli/output.h"
#include "store/base/text.h"
#include "store/source/hub.h"

namespace tensord::cli {
namespace {

void list_checkpoints(const Context& context) {
  const std::vector<std::string> names = context.client.checkpoints(context.call);
  if (context.arguments.json) return print({{"checkpoints", names}});
  if (names.empty())
    fmt::print(stderr, "The roots hold no file that is named like a checkpoint.\n");
  for (const std::string& name : names) fmt::print("{}\n", printable(name));
}

void print_quantised(const std::vector<QuantisedWeight>& weights) {
  Table table({"QUANTISED", "SCHEME", "SHAPE", "~NOTES"});
  for (const auto& [name, shape, scheme, parts, refusal] : weights) {
    table.add({name, scheme, refusal.empty() ? shape_text(shape) : "",
               refusal.empty() ? "" : "not decoded: " + refusal});
  }
  if (!weights.empty()) table.print();
}

void print_tensors(const Checkpoint& checkpoint, const std::vector<TensorInfo>& tensors,
                   const std::vector<QuantisedWeight>& quantised,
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
  print_quantised(quantised);
  for (const Skipped& entry : skipped) {
    fmt::print("skipped {}: {}\n", quote(entry.name), printable(entry.reason));
  }
  const std::string count = checkpoint.tensors().empty() ? "no tensors"
                            : tensors.size() == 1        ? "1 tensor"
                                                         : with_commas(tensors.size()) + " tensors";
  fmt::print("{}, {}, {}, version {}\n", count, human_bytes(total), checkpoint.format(),
             checkpoint.version());
}

std::string short_version(const std::string& version) { return version.substr(0, 8); }

/// A line for the client, and one for each thing that it holds.
void print_client(const ClientInfo& client) {
  fmt::print("{}, {}{}\n", printable(client.name), client.transport,
             client.connections == 0
                 ? ", not connected"
                 : fmt::format(", {} requests, {} served", with_commas(client.requests),
                               human_bytes(client.served_bytes)));
  if (!client.command.empty()) fmt::print("  command: {:.89}\n", printable(client.command));
  for (const Holding& each : client.holdings) {
    const std::string id = hub_id(each.path);
    const std::string what =
        fmt::format("{}, version {}{}", printable(id.empty() ? each.path : id),
                    short_version(each.version), each.outdated ? " (outdated)" : "");
    if (each.path.empty()) {
      fmt::print("  holds {} that it has shared by content\n", human_bytes(each.bytes));
    } else if (each.bytes == 0) {
      fmt::print("  has open {}\n", what);
    } else {
      fmt::print("  holds {} of {}, as {}\n", human_bytes(each.bytes), what,
                 fmt::join(each.dtypes, ", "));
    }
  }
}

}  // namespace

void list(const Context& context) {
  if (context.arguments.checkpoint.empty()) return list_checkpoints(context);
  const Checkpoint checkpoint = context.open();
  std::vector<TensorInfo> tensors = checkpoint.tensors(context.call);
  std::vector<Skipped> skipped = checkpoint.skipped();
  std::vector<QuantisedWeight> quantised = checkpoint.quantised();
  if (const std::string& glob = context.arguments.name; !glob.empty()) {
    check_glob(glob, checkpoint, context.call);
    const auto is_other = [&](const auto& entry) { return !matches(glob, entry.name); };
    std::erase_if(tensors, is_other);
    std::erase_if(skipped, is_other);
    std::erase_if(quantised, is_other);
  }
  if (!context.arguments.json) return print_tensors(checkpoint, tensors, quantised, skipped);
  Json listed = Json::array();
  for (const TensorInfo& tensor : tensors) listed.push_back(to_json(tensor));
  Json json{{"checkpoint", checkpoint.path()},
            {"version", checkpoint.version()},
            {"format", checkpoint.format()},
            {"metadata", nlohmann::json(checkpoint.metadata(context.call))},
            {"skipped", to_json(skipped)}};
  json["tensors"] = std::move(listed);
  for (const auto& [name, shape, scheme, parts, refusal] : quantised) {
    json["quantised"].push_back({{"name", name},
                                 {"shape", shape},
                                 {"scheme", scheme},
                                 {"parts", parts},
                                 {"refusal", refusal}});
  }
  print(json);
}

void list_files(const Context& context) {
  Json all = Json::array();
  Table table({"<CHECKPOINT", "VERSION", ">SIZE", ">RESIDENT", ">DECODED", ">CLIENTS", "~NOTES"});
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
                   {"clients", file.clients},
                   {"outdated", file.outdated},
                   {"pins", file.pins}});
    std::vector<std::string> notes;
    if (file.outdated) notes.emplace_back("outdated");
    for (const std::string& dtype : file.pins) notes.push_back("pinned " + dtype);
    for (const std::string& alias : file.aliases) notes.push_back("as " + alias);
    table.add({file.hub_id.empty() ? file.path : file.hub_id, short_version(file.version),
               human_bytes(file.size), human_bytes(file.resident_bytes),
               human_bytes(file.decoded_bytes), with_commas(file.clients),
               fmt::format("{}", fmt::join(notes, ", "))});
  }
  context.arguments.json ? print({{"files", all}}) : table.print();
}

void list_clients(const Context& context) {
  Json all = Json::array();
  for (const ClientInfo& client : context.client.clients(context.call)) {
    if (!context.arguments.json) print_client(client);
    Json holdings = Json::array();
    for (const Holding& each : client.holdings) {
      holdings.push_back({{"checkpoint", each.path},
                          {"version", each.version},
                          {"outdated", each.outdated},
                          {"dtypes", each.dtypes},
                          {"bytes", each.bytes}});
    }
    all.push_back({{"name", client.name},
                   {"transport", client.transport},
                   {"pid", client.pid},
                   {"command", client.command},
                   {"connections", client.connections},
                   {"requests", client.requests},
                   {"served_bytes", client.served_bytes},
                   {"held_bytes", client.held_bytes},
                   {"holdings", holdings}});
  }
  if (context.arguments.json) print({{"clients", all}});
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
