// Private memory in which the cold ranges of files wait between the storage and the decoder.
//
// It does the page cache's job, but is bounded, is filled by large reads, and is given back within
// seconds. A file's bytes lie at their own offsets in a reserved range of addresses, so a decoder
// reads them as it would the file's mapping. The unit is a huge page. Whoever wants a page pins it:
// the first pin has it read, later ones share it, and the last to go frees it.
#pragma once

#include <condition_variable>
#include <deque>
#include <map>
#include <memory>
#include <mutex>

#include "store/base/weak_map.h"
#include "store/source/uncached.h"

namespace tensord {

/// Thread-safe. It must be owned by a shared_ptr, which its threads share.
class Staging : public std::enable_shared_from_this<Staging> {
  struct Area;
  struct Device;

 public:
  using File = std::shared_ptr<const MappedFile>;

  /// Keeps some pages of one file.
  class Pin {
   public:
    Pin(const Pin&) = delete;
    Pin& operator=(const Pin&) = delete;
    ~Pin();

    /// Stands for the whole file, but only the pinned pages may be read, once they have arrived.
    Bytes bytes() const;

    /// Waits up to `patience`. Throws if they cannot be read.
    bool has_arrived(std::chrono::milliseconds patience = {}) const;

   private:
    friend Staging;

    Pin(std::shared_ptr<Staging> staging, std::shared_ptr<Area> area, Extent pages);

    const std::shared_ptr<Staging> staging_;
    const File file_;
    const std::shared_ptr<Area> area_;
    const Extent pages_;
  };

  /// `limit` bounds the pages, but for the little that a request needs to make any progress. They
  /// take only memory that is free.
  explicit Staging(std::uint64_t limit);

  std::uint64_t limit() const { return limit_; }

  /// The size of a large read.
  std::uint64_t read_bytes() const { return read_bytes_; }

  /// How far a request should pin ahead of its decoding, to keep the file's device busy.
  std::uint64_t lead(const MappedFile& file) const;

  /// Whether the page is pinned by anyone.
  bool has(const MappedFile& file, std::uint64_t offset) const;

  /// Ends the oldest lingering until `bytes` more would fit. Returns whether they do.
  bool make_room(std::uint64_t bytes);

  /// Pins the pages that `extent` touches. Reading begins at the next start(), so that pins which
  /// are made together are read together. Null if there is no memory for them.
  std::shared_ptr<Pin> pin(const File& file, Extent extent);

  void start();

  /// Keeps `pin` for a moment, for the next get or for a rank that is a little behind.
  void linger(std::shared_ptr<Pin> pin);

  /// As in Reclaimer.
  Amount reclaim(Amount wanted, bool is_trial);

  /// Ends the lingering of these files' pages.
  void forget(Files files);

 private:
  using Clock = std::chrono::steady_clock;
  using Lock = std::unique_lock<std::mutex>;

  struct Lingering {
    std::shared_ptr<Pin> pin;
    Clock::time_point until;
  };

  struct Read {
    File file;
    std::shared_ptr<Area> area;
    Extent pages;
  };

  std::shared_ptr<Area> area_of(const File& file);
  void release(Area& area, Extent pages);
  bool has_queued(Device& device);
  Read next_read(Device& device);
  void settle(const Read& read, const std::exception_ptr& failure);
  void dispatch(const std::shared_ptr<Device>& device);
  StorageKind kind_of(const std::shared_ptr<Device>& device, const Read& read);
  void perform(const std::shared_ptr<Device>& device, const Read& read);
  void end_oldest_lingering(Lock& lock);
  void expire();

  const std::uint64_t limit_;
  const std::uint64_t read_bytes_;
  mutable std::mutex mutex_;
  WeakMap<std::map<std::uint64_t, std::weak_ptr<Area>>> areas_;      ///< By the file's id.
  WeakMap<std::map<std::uint64_t, std::weak_ptr<Device>>> devices_;  ///< By their numbers.
  std::uint64_t bytes_ = 0;
  /// For the pages, and a descriptor for each read.
  Reservation reservation_{Expense::read_ahead};
  std::deque<Lingering> lingering_;  ///< Oldest first.
  bool is_expiring_ = false;
};

}  // namespace tensord
