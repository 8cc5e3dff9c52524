#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "store/plan/plan.h"
#include "store/source/mapped_file.h"

namespace tensord {

/// One version of a checkpoint: its index, and a way to its elements. Thread-safe.
///
/// A reader calls prefetch, read, release and check, in that order. What read wrote may be used
/// only once check has passed.
class Snapshot {
 public:
  enum class State {
    current,
    /// No longer what its name leads to, but whole.
    outdated,
    /// It can serve nothing more.
    broken,
  };

  /// How the reading of this snapshot is best divided.
  struct Grain {
    /// The bytes of result that one call of read should produce.
    std::uint64_t piece;
    /// The largest tensor that is worth reading on the chance that it will be asked for.
    std::uint64_t neighbour;
  };

  virtual ~Snapshot() = default;

  virtual const Index& index() const = 0;

  /// "LAYOUT-COPY". The first half covers the files' sizes and mtimes and the index, which copies
  /// share but so can other weights. The second covers their file systems, inodes and ctimes.
  virtual const std::string& version() const = 0;

  /// What the cache files results under. Snapshots with one key have the same bytes.
  virtual const std::string& content_key() const { return version(); }

  /// Promises a caller who named this version that only its very files will be read. Throws if it
  /// is too late for that.
  virtual void keep_to_version() const {}

  /// The files on this host, by number.
  virtual std::span<const std::shared_ptr<const MappedFile>> files() const { return {}; }

  virtual State state() const = 0;
  virtual Grain grain() const = 0;

  /// Whether workers may map file `number` themselves.
  virtual bool is_direct(std::uint32_t /*number*/) const { return false; }

  /// Waits until the disk has delivered what read will need.
  virtual void prefetch(Parts /*parts*/, const Poll& /*poll*/) const {}

  /// Brings into the page cache, in order, what a worker is about to map for itself.
  virtual void read_in(Parts /*parts*/, const Poll& /*poll*/) const {}

  /// Reads ahead for a worker that asks for one whole tensor at a time, and now needs `parts`.
  virtual void read_around(Parts /*parts*/, const Poll& /*poll*/) const {}

  /// Writes each part at its offset, where `out` stands for the first part's offset.
  virtual void read(Parts parts, std::byte* out, const Poll& poll) const = 0;

  /// Takes the source of `parts` out of this process's page tables.
  virtual void release(Parts /*parts*/) const {}

  /// Throws if the source of `parts` is no longer this version.
  virtual void check(Parts parts, Ask ask) const = 0;

  /// Throws if the data fails a checksum of its format's.
  virtual void verify(const Poll& poll) const = 0;
};

/// The half of a version that copies of its files share.
inline std::string_view layout_part(std::string_view version) {
  return version.substr(0, version.find('-'));
}

/// A snapshot under the name that its source knows it by.
struct Opened {
  std::string name;
  std::shared_ptr<const Snapshot> snapshot;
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
