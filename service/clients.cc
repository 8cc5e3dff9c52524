#include "service/clients.h"

#include <fmt/core.h>

#include <algorithm>

#include "store/base/text.h"

namespace tensord {
namespace {

constexpr HolderId kFirstNamed = HolderId{1} << 32;

HolderId id_of(const std::string& name) {
  return kFirstNamed + static_cast<HolderId>(std::hash<std::string>()(name) >> 2);
}

}  // namespace

Clients::Visit::Visit(Clients& clients, std::int64_t pid, const std::string& name,
                      std::string_view transport)
    : clients_(clients), id_(pid > 0 ? pid : id_of(name)) {
  const std::lock_guard lock(clients_.mutex_);
  Client& client = clients_.clients_.try_emplace(id_, Client{name, transport}).first->second;
  client.name = name;  // A process keeps its connections when it becomes another program.
  ++client.connections;
}

Clients::Visit::~Visit() {
  const std::lock_guard lock(clients_.mutex_);
  if (--clients_.clients_[id_].connections == 0) clients_.clients_.erase(id_);
}

bool Clients::is_pid(HolderId id) { return id < kFirstNamed; }

std::string Clients::command_of(HolderId id) try {
  constexpr std::size_t kMostBytes = 1024;
  if (!is_pid(id)) return "";
  std::string words = read_file(fmt::format("/proc/{}/cmdline", id)).substr(0, kMostBytes);
  std::ranges::replace(words, '\0', ' ');
  return std::string(trim(words));
} catch (const Error&) {
  return "";
}

void Clients::count_request(HolderId id, std::uint64_t bytes) {
  const std::lock_guard lock(mutex_);
  if (const auto client = clients_.find(id); client != clients_.end()) {
    ++client->second.requests;
    client->second.served += bytes;
  }
}

std::string Clients::describe(HolderId id) const {
  const std::lock_guard lock(mutex_);
  if (const auto client = clients_.find(id); client != clients_.end()) return client->second.name;
  return is_pid(id) ? fmt::format("pid {}", id) : "a worker that has disconnected";
}

std::map<HolderId, Clients::Client> Clients::all() const {
  const std::lock_guard lock(mutex_);
  return clients_;
}

}  // namespace tensord
