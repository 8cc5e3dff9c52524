#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <vector>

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
  };

  /// A name is looked for in `sources` in order. Idle snapshots may keep `max_files` files open.
  Catalog(std::vector<std::unique_ptr<Source>> sources, std::size_t max_files, OnGone on_gone,
          DescribeHolder describe_holder);

  /// An empty `version` means the current one.
  Opened open(const std::string& name, const std::string& version, const Lookup& lookup);

  /// A descriptor that keeps the version open while it, or a mapping of it, exists.
  Fd hold(const Opened& opened, HolderId holder);

  /// Keeps `opened` open while it is current, and makes `alias`, unless empty, a name for it.
  void load(const Opened& opened, const std::string& alias);

  /// Undoes load, and closes the checkpoint if no client has it open. Returns its content keys.
  std::vector<std::string> unload(const std::string& name, const Lookup& lookup);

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
    Fd file = make_memory_file("tensord-version", 1);
  };

  struct Record {
    std::shared_ptr<const Snapshot> snapshot;
    /// Each name that has led here, and whether it still did when it was last opened.
    std::map<std::string, bool> names;
    std::shared_ptr<const Holds> holds;
    std::uint64_t last_use = 0;
    bool loaded = false;
    bool sweeping = false;

    bool is_idle() const { return snapshot.use_count() == 1 && !(holds && is_held(holds->file)); }
    bool is_named() const;
    Amount size() const;
  };
  using Records = std::map<std::string, Record, std::less<>>;

  std::string resolve(const std::string& name) const;
  std::shared_ptr<const Snapshot> find(const std::string& name, const std::string& version);
  Opened ask_sources(const std::string& name, const std::string& version, const Lookup& lookup);
  void remember(const Opened& opened);
  Record take(Records::iterator record);
  std::vector<Records::iterator> idle_records();
  void close_idle(std::vector<Record>& closed);
  Amount reclaim(Amount wanted, bool is_trial);
  std::string describe_holders() const;

  const std::vector<std::unique_ptr<Source>> sources_;
  const std::size_t max_files_;
  const OnGone on_gone_;
  const DescribeHolder describe_holder_;

  mutable std::mutex mutex_;
  Records records_;  ///< By version.
  std::map<std::string, std::string> current_versions_;
  std::map<std::string, std::string> aliases_;
  std::uint64_t clock_ = 0;
  std::size_t open_files_ = 0;
  std::size_t close_at_;
  const std::shared_ptr<void> reclaimer_;
};

}  // namespace tensord
