// The calls that show and manage the daemon's state.
#include "service/calls.h"
#include "store/base/fail.h"
#include "store/base/text.h"
#include "store/source/hub.h"

namespace tensord {
namespace {

void report_freed(const Call& call, std::uint64_t bytes) {
  v1::Freed reply;
  reply.set_bytes(bytes);
  call.finish(reply);
}

void write(const Stock& stock, const Census::Share& share, v1::ListClientsReply::Holding& holding) {
  holding.set_checkpoint(as_utf8(stock.provenance.name));
  holding.set_version(stock.provenance.version);
  holding.set_outdated(stock.is_outdated);
  holding.set_bytes(share.bytes);
  for (std::size_t i = 0; i < share.dtypes.size(); ++i) {
    if (share.dtypes[i]) holding.add_dtypes()->assign(to_string(static_cast<DType>(i)));
  }
}

}  // namespace

void list_files(Call& call, const v1::Empty& /*request*/) {
  Pages<v1::ListFilesReply> pages(call);
  for (const Stock& stock : call.service.inventory()) {
    const Provenance& from = stock.provenance;
    if (from.name.empty()) continue;
    auto& file = *pages.add(from.name.size() + 128).add_files();
    file.set_checkpoint(as_utf8(from.name));
    file.set_hub_id(as_utf8(hub_id(from.name)));
    file.set_version(from.version);
    file.set_format(from.format);
    for (const std::string& alias : stock.aliases) file.add_aliases(alias);
    for (const Pin& pin : stock.pins) {
      file.add_pins()->assign(pin.dtype ? to_string(*pin.dtype) : "stored");
    }
    file.set_size(from.file_bytes);
    for (const auto& member : stock.snapshot ? stock.snapshot->files() : Files()) {
      file.set_resident(file.resident() + member->resident_bytes());
    }
    file.set_tensors(from.tensors);
    file.set_decoded(stock.cached_bytes);
    file.set_clients(stock.holders.size());
    file.set_outdated(stock.is_outdated);
  }
  pages.finish();
}

void get_stats(Call& call, const v1::Empty& /*request*/) {
  v1::StatsReply reply;
  for (const Stat& stat : call.service.stats()) {
    auto& added = *reply.add_stats();
    added.set_name(stat.gpu != nullptr ? fmt::format("gpu{}_{}", stat.gpu->number(), stat.name)
                                       : stat.name);
    added.set_value(stat.value);
  }
  call.finish(reply);
}

void unload(Call& call, const v1::CheckpointRef& request) {
  std::uint64_t freed = 0;
  for (const std::string& version : call.catalog().unload(request.checkpoint(), {call.poll})) {
    freed += call.cache().evict(version);
    call.cache().retire(version);
  }
  call.service.inheritance().record_names();
  report_freed(call, freed);
}

void evict(Call& call, const v1::CheckpointRef& request) {
  const std::string version =
      request.checkpoint().empty() ? "" : call.open(request).snapshot->content_key();
  report_freed(call, call.cache().evict(version));
}

void pin(Call& call, const v1::PinRequest& request) {
  const auto dtype =
      request.dtype().empty() ? std::nullopt : std::optional(parse_dtype(request.dtype()));
  v1::Progress reply;
  reply.set_total(call.service.pins().add({request.checkpoint(), dtype}, call.monitor()));
  reply.set_done(reply.total());
  call.service.inheritance().record_names();
  call.finish(reply);
}

void unpin(Call& call, const v1::CheckpointRef& request) {
  call.service.pins().remove(request.checkpoint(), call.poll);
  call.service.inheritance().record_names();
  call.finish(v1::Empty());
}

void reload(Call& call, const v1::Empty& /*request*/) {
  if (!call.service.on_reload)
    fail(ErrorCode::unsupported, "an embedded store has no config to reload");
  v1::ReloadReply reply;
  for (const std::string& warning : call.service.on_reload()) reply.add_warnings(as_utf8(warning));
  call.finish(reply);
}

void list_clients(Call& call, const v1::Empty& /*request*/) {
  const std::vector<Stock> stocks = take_inventory(call.catalog(), call.service.pins(),
                                                   call.cache().census(std::chrono::hours(1)));
  const Clients& registry = call.service.clients();
  std::map<HolderId, Clients::Client> clients = registry.all();
  std::multimap<HolderId, const Stock*> holdings;
  for (const Stock& stock : stocks) {
    for (const auto& [id, share] : stock.holders) {
      holdings.emplace(id, &stock);
      if (!clients.contains(id)) clients[id] = {registry.describe(id), "unix"};
    }
  }
  Pages<v1::ListClientsReply> pages(call);
  for (const auto& [id, client] : clients) {
    v1::ListClientsReply::Client added;
    added.set_name(client.name);
    added.mutable_transport()->assign(client.transport);
    added.set_pid(Clients::is_pid(id) ? id : 0);
    added.set_command(as_utf8(Clients::command_of(id)));
    added.set_connections(client.connections);
    added.set_requests(client.requests);
    added.set_served(client.served);
    for (auto [it, end] = holdings.equal_range(id); it != end; ++it) {
      const Census::Share& share = it->second->holders.at(id);
      write(*it->second, share, *added.add_holdings());
      added.set_held(added.held() + share.bytes);
    }
    *pages.add(added.ByteSizeLong()).add_clients() = added;
  }
  pages.finish();
}

}  // namespace tensord
