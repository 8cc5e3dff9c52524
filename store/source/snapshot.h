// What the rest of the store knows of where checkpoints come from.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>

#include "store/plan/plan.h"
#include "store/source/mapped_file.h"

namespace tensord {

/// Memory that a read fills with some parts: a segment, or the messages of a stream.
class Target {
 public:
  /// Writes a piece at an address that stands for its first part's offset.
  using Fill = std::function<void(std::byte* out)>;

  virtual ~Target() = default;

  /// Their offsets ascend.
  virtual Parts parts() const = 0;

  /// Called when the read gets here. If it returns false, the read passes over this target.
  virtual bool claim() = 0;

  /// Called for each piece, and calls `fill` if it still wants it. What that writes may yet turn
  /// out to be wrong.
  virtual void write(Parts piece, const Fill& fill) = 0;

  /// Called once every piece is written, and is known to be of the version that was asked for.
  virtual void complete() = 0;
};

struct ReadRequest {
  std::span<Target* const> targets;
  /// Runs on the calling thread.
  const Poll& poll;
  /// If this is one of a run of gets, the number of the tensor that was asked for.
  std::optional<std::uint32_t> run_at{};
  /// If set, pieces have at most this size and are written in order, on the calling thread.
  /// Otherwise they are written in any order, on several threads at once.
  std::optional<std::uint64_t> ordered_piece_bytes{};
};

/// One version of a checkpoint: its index, and a way to its elements. Thread-safe.
class Snapshot {
 public:
  enum class State {
    current,
    /// No longer what its name leads to, but whole.
    outdated,
    /// It can serve nothing more.
    broken,
  };

  virtual ~Snapshot() = default;

  virtual const Index& index() const = 0;

  /// "LAYOUT-COPY". The first half covers the files' sizes and mtimes and the index, which copies
  /// share but so can other weights. The second covers their file systems, inodes and ctimes.
  virtual const std::string& version() const = 0;

  /// What the cache files results under. Snapshots with one key have the same bytes.
  virtual const std::string& content_key() const { return version(); }

  /// What another daemon would know the results that have been read so far by.
  virtual std::string lasting_key() const { return content_key(); }

  /// The name that it was first opened by. Empty if it has none.
  virtual std::string name() const { return ""; }

  /// Promises a caller who named this version that only its very files will be read. Throws if it
  /// is too late for that.
  virtual void keep_to_version() const {}

  virtual State state() const = 0;

  /// The user whose bytes these are, if not every caller may read them.
  virtual std::optional<uid_t> owner() const { return std::nullopt; }

  /// Fills and completes each target that it can claim, or throws.
  virtual void read(const ReadRequest& request) const = 0;

  /// Throws if the files of `parts` are known to have changed. Results that were read earlier are
  /// still right then, but a caller is told to open the checkpoint again.
  virtual void check_unchanged(Parts /*parts*/) const {}

  /// Throws if the data fails a checksum of its format's.
  virtual void verify(const Poll& poll) const = 0;

  /// The largest tensor that is worth building on the chance that it will be asked for.
  virtual std::uint64_t largest_neighbour() const = 0;

  /// What its index takes in the ledger.
  virtual std::uint64_t index_bytes() const { return 0; }

  /// The files on this host, by number.
  virtual Files files() const { return {}; }

  /// Whether workers may map that file themselves.
  virtual bool is_direct(std::uint32_t /*file*/) const { return false; }

  /// Brings into the page cache what a worker is about to map for itself, or throws.
  virtual void page_in(Parts /*parts*/, std::optional<std::uint32_t> /*run_at*/,
                       const Poll& /*poll*/) const {}
};

/// The half of a version that copies of its files share.
inline std::string_view layout_part(std::string_view version) {
  return version.substr(0, version.find('-'));
}

/// A snapshot under the name that its source knows it by.
struct Opened {
  std::string name;
  std::shared_ptr<const Snapshot> snapshot;
  /// From a source: whether this is what the name leads to now.
  bool is_current = true;
};

/// Who is asking a source.
struct Lookup {
  Poll poll = [] {};
  /// The daemons that have passed the question on, by which a loop of upstreams is noticed.
  std::vector<std::uint64_t> via{};
  /// Which of a folder's variants is wanted, such as "fp16". Empty for its default.
  std::string variant{};
};

/// Where checkpoints come from: the roots, or another daemon.
class Source {
 public:
  virtual ~Source() = default;

  /// What `name` is now or, if the source still has it, what it was at `version`. While a
  /// snapshot is alive and unchanged, this returns that same one.
  virtual Opened open(const std::string& name, const std::string& version,
                      const Lookup& lookup) = 0;

  virtual std::vector<std::string> list(const Lookup& lookup) = 0;
};

}  // namespace tensord
