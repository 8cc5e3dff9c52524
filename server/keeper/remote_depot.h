#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <set>

#include "server/socket/systemd.h"
#include "store/os/depot.h"

namespace tensord {

/// The depot in systemd or in a tensord-keeper, which take the same notices.
///
/// If the other side is gone, or lets a notice wait for a second, the daemon goes on without it,
/// and mend() later brings it up to date. It must be owned by a shared_ptr.
class RemoteDepot final : public Depot, public std::enable_shared_from_this<RemoteDepot> {
 public:
  /// Hears why the other side is out of reach, or nothing once it is back.
  using Report = std::function<void(const std::string& trouble)>;

  /// With no `keeper_socket`, it is systemd's.
  RemoteDepot(std::string keeper_socket, Report report);
  ~RemoteDepot() override;

  /// Connects, and returns what earlier daemons left. `handed` is what systemd has handed back.
  std::vector<Deposited> collect(std::vector<NamedFile> handed);

  Deposited deposit(Fd file) override;
  bool is_reachable() const override;

  /// Notices if the other side has gone, and connects again.
  void mend();

  /// From now on nothing is withdrawn, so that all of it stays for the next daemon.
  void close();

 private:
  class Line;

  struct Entry {
    int descriptor;
    bool is_stored;
  };

  std::unique_ptr<Line> connect(std::vector<NamedFile>& there, bool with_files);
  Deposited enter(const std::string& name, Fd file, bool is_stored);
  bool send(const std::string& notice, int file = -1);
  void withdraw(const std::string& name);
  void note_trouble(const std::string& trouble);

  const std::string keeper_socket_;
  const Report report_;
  mutable std::mutex mutex_;
  std::unique_ptr<Line> line_;  ///< Null while the other side is out of reach.
  bool is_closed_ = false;
  bool is_in_trouble_ = false;
  std::map<std::string, Entry> entries_;
  /// What the other side may have, and should not.
  std::set<std::string> unwanted_;
  std::uint32_t next_name_ = 0;
};

}  // namespace tensord
