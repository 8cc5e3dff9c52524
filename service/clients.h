#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "service/exchange.h"

namespace tensord {

/// The clients that are connected now, with how much each has asked for. Thread-safe.
class Clients {
 public:
  struct Client {
    std::string name;
    std::string_view transport;
    std::uint64_t connections = 0;
    std::uint64_t requests = 0;
    std::uint64_t served = 0;
  };

  /// One connection or gRPC call. Its client is listed while any Visit of that client exists.
  class Visit {
   public:
    /// `pid` is 0 if it is unknown. Visits with one pid, or else one name, are one client.
    Visit(Clients& clients, std::int64_t pid, const std::string& name, std::string_view transport);
    Visit(const Visit&) = delete;
    Visit& operator=(const Visit&) = delete;
    ~Visit();

    HolderId id() const { return id_; }

   private:
    Clients& clients_;
    HolderId id_;
  };

  /// Whether an id is a process id.
  static bool is_pid(HolderId id);

  /// The command line of that process. Empty if it cannot be seen.
  static std::string command_of(HolderId id);

  void count_request(HolderId id, std::uint64_t bytes);

  /// A name for messages. It also works for a client that has disconnected but still holds memory.
  std::string describe(HolderId id) const;

  std::map<HolderId, Client> all() const;

 private:
  mutable std::mutex mutex_;
  std::map<HolderId, Client> clients_;
};

}  // namespace tensord
