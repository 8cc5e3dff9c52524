// The calls that show and manage the daemon's state.
#include "service/calls.h"
#include "store/base/text.h"
#include "store/source/hub.h"

namespace tensord {
namespace {

void report_freed(const Call& call, std::uint64_t bytes) {
  v1::Freed reply;
  reply.set_bytes(bytes);
  call.finish(reply);
}

}  // namespace

void list_files(Call& call, const v1::Empty& /*request*/) {
  Census usage = call.cache().census({});
  Pages<v1::ListFilesReply> pages(call);
  for (const Catalog::Listing& listing : call.catalog().open_checkpoints()) {
    const Snapshot& snapshot = *listing.opened.snapshot;
    auto& file = *pages.add(listing.opened.name.size() + 128).add_files();
    file.set_checkpoint(as_utf8(listing.opened.name));
    file.set_hub_id(as_utf8(hub_id(listing.opened.name)));
    file.set_version(snapshot.version());
    file.set_format(snapshot.index().format());
    for (const std::string& alias : listing.aliases) file.add_aliases(alias);
    for (const auto& member : snapshot.files()) {
      file.set_size(file.size() + member->bytes().size());
      file.set_resident(file.resident() + member->resident_bytes());
    }
    file.set_tensors(snapshot.index().size());
    file.set_decoded(usage.bytes_by_version[snapshot.content_key()]);
    file.set_clients(listing.holders.size());
  }
  pages.finish();
}

void get_stats(Call& call, const v1::Empty& /*request*/) {
  v1::StatsReply reply;
  for (const Stat& stat : call.service.stats()) {
    auto& added = *reply.add_stats();
    added.set_name(stat.name);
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
  report_freed(call, freed);
}

void evict(Call& call, const v1::CheckpointRef& request) {
  const std::string version =
      request.checkpoint().empty() ? "" : call.open(request).snapshot->content_key();
  report_freed(call, call.cache().evict(version));
}

void list_clients(Call& call, const v1::Empty& /*request*/) {
  Census usage = call.cache().census(std::chrono::hours(1));
  const Clients& registry = call.service.clients();
  std::map<HolderId, Clients::Client> clients = registry.all();
  for (const auto& [id, bytes] : usage.bytes_by_holder) {
    clients.try_emplace(id, Clients::Client{registry.describe(id), "unix"});
  }
  Pages<v1::ListClientsReply> pages(call);
  for (const auto& [id, client] : clients) {
    auto& added = *pages.add(client.name.size()).add_clients();
    added.set_name(client.name);
    added.mutable_transport()->assign(client.transport);
    added.set_pid(Clients::is_pid(id) ? id : 0);
    added.set_connections(client.connections);
    added.set_requests(client.requests);
    added.set_served(client.served);
    added.set_held(usage.bytes_by_holder[id]);
  }
  pages.finish();
}

}  // namespace tensord
