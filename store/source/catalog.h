#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "store/os/depot.h"
#include "store/os/holds.h"
#include "store/source/snapshot.h"

namespace tensord {

/// Turns a name and a version into a snapshot, and decides how long snapshots stay open.
///
/// A version stays while a request uses it or a client holds it, whatever becomes of its name.
/// After that it stays only if it is current, and until the ledger needs its room. Thread-safe; no
/// lock is held while a source or a file system is asked anything.
class Catalog {
 public:
  /// Hears the content key of each version that can never be opened again.
  using OnGone = std::function<void(const std::string& version)>;

  struct Listing {
    Opened opened;
    std::vector<std::string> aliases;
    std::vector<HolderId> holders;
    /// Whether its name is known to lead elsewhere now, or nowhere.
    bool is_outdated = false;
  };

  /// What `load` has been told, which the next daemon must be told again.
  struct Names {
    std::map<std::string, std::string> aliases;
    std::set<std::string> loaded;
  };

  /// A name is looked for in `sources` in order. Idle snapshots may keep `max_files` files open.
  /// `depot` may be null.
  Catalog(std::vector<std::unique_ptr<Source>> sources, std::size_t max_files, OnGone on_gone,
          DescribeHolder describe_holder, Depot* depot);

  /// An empty `version` means the current one.
  Opened open(const std::string& name, const std::string& version, const Lookup& lookup);

  /// A descriptor that keeps the version open while it, or a mapping of it, exists.
  Fd hold(const Opened& opened, HolderId holder);

  /// Takes over the holds on a version that were taken at an earlier daemon, unless it is gone.
  void adopt_holds(Deposited file, const Label& label, const Lookup& lookup);

  /// Keeps `opened` open while it is current.
  void load(const Opened& opened);

  /// Makes `alias` another name. Throws if it would hide a checkpoint.
  void add_alias(const std::string& alias, const Opened& opened, const Lookup& lookup);

  Names names() const;
  void restore_aliases(std::map<std::string, std::string> aliases);

  /// Forgets each name that `is_revoked`, and closes the versions that have none left, whoever has
  /// them open. It is for a source that has come to admit less.
  void revoke(const std::function<bool(const Opened&)>& is_revoked);

  /// Undoes load, and closes the checkpoint if no client has it open. Returns its content keys.
  std::vector<std::string> unload(const std::string& name, const Lookup& lookup);

  /// What an alias stands for. Any other name stands for itself.
  std::string resolve(const std::string& name) const;

  std::size_t size() const;
  std::vector<Listing> open_checkpoints() const;
  std::vector<std::string> list(const Lookup& lookup) const;

  /// Closes the versions that are broken, and those that are outdated and idle. It can block on a
  /// hung mount; another call made meanwhile passes over that checkpoint.
  void sweep();

 private:
  /// The file on which a version's holds are taken.
  struct Holds {
    Reservation reservation{Expense::indexes, descriptors_amount(1)};
    Deposited deposited{};
  };

  struct Record {
    std::shared_ptr<const Snapshot> snapshot;
    /// Each name that has led here, and whether it still did when it was last opened.
    std::map<std::string, bool> names;
    /// New holds go on the first. Any others are from earlier daemons.
    std::vector<std::shared_ptr<const Holds>> holds;
    std::uint64_t last_use = 0;
    bool loaded = false;
    bool sweeping = false;
    bool is_outdated = false;

    bool is_idle() const;
    bool is_named() const;
    Amount size() const;
  };
  using Records = std::map<std::string, Record, std::less<>>;

  std::shared_ptr<const Snapshot> find(const std::string& name, const std::string& version);
  Opened ask_sources(const std::string& name, const std::string& version, const Lookup& lookup);
  bool remember(const Opened& opened, std::uint64_t revocations);
  std::shared_ptr<const Holds> make_holds(const Opened& opened) const;
  Record take(Records::iterator record);
  std::vector<Records::iterator> idle_records();
  void close_idle(std::vector<Record>& closed);
  Amount reclaim(Amount wanted, bool is_trial);
  std::string describe_holders() const;

  const std::vector<std::unique_ptr<Source>> sources_;
  const std::size_t max_files_;
  const OnGone on_gone_;
  const DescribeHolder describe_holder_;
  Depot* const depot_;

  mutable std::mutex mutex_;
  Records records_;  ///< By version.
  std::map<std::string, std::string> current_versions_;
  std::map<std::string, std::string> aliases_;
  std::atomic<std::uint64_t> revocations_ = 0;
  std::uint64_t clock_ = 0;
  std::size_t open_files_ = 0;
  std::size_t close_at_;
  const std::shared_ptr<void> reclaimer_;
};

}  // namespace tensord
