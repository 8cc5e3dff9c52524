// The one account of the memory and the descriptors that this process takes.
//
// Whatever grows with its input or with the number of callers is reserved here before it is made.
// If there is no room, what is idle is reclaimed. If that is not enough, but work that is under way
// will give enough back, the reservation waits its turn. Otherwise it fails, with nothing
// reclaimed.
//
// The room follows what the machine and the cgroup have left. Each kind of expense stops at its own
// distance from the end, so that work which has begun can always get what it needs to finish, and
// so that an administrator can still connect.
#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <shared_mutex>
#include <string>

#include "store/os/machine.h"

namespace tensord {

/// What is idle is reclaimed from the last of these to the first.
enum class Expense : std::uint8_t {
  segments,
  /// Of open checkpoints, with their files, and of the results in the cache.
  indexes,
  connections,
  // The rest are given back within moments.
  /// Messages, plans, and indexes while they are read.
  requests,
  read_ahead,
  /// Pieces and descriptors on their way to a caller.
  buffers,
  /// Decompressors and helper processes.
  decoders,
};

inline constexpr auto kExpenseNames = std::to_array<std::string_view>(
    {"segments", "indexes", "connections", "requests", "read_ahead", "buffers", "decoders"});

/// Either number is negative where it stands for a debt, or for a need that is more than met.
struct Amount {
  std::int64_t bytes = 0;
  std::int64_t descriptors = 0;

  bool has_any() const { return bytes > 0 || descriptors > 0; }

  Amount operator+(Amount other) const {
    return {bytes + other.bytes, descriptors + other.descriptors};
  }
  Amount operator-(Amount other) const {
    return {bytes - other.bytes, descriptors - other.descriptors};
  }
  Amount& operator+=(Amount other) { return *this = *this + other; }
  Amount& operator-=(Amount other) { return *this = *this - other; }
};

/// More than any machine has, and safe to add to.
inline constexpr std::int64_t kBoundless = INT64_MAX / 4;

inline Amount bytes_amount(std::uint64_t bytes) {
  return {static_cast<std::int64_t>(std::min<std::uint64_t>(bytes, kBoundless)), 0};
}
inline Amount descriptors_amount(std::uint64_t count) {
  return {0, static_cast<std::int64_t>(count)};
}

/// What segments leave of a memory of this size to other programs: a tenth, up to 8 GiB.
inline std::int64_t margin_of(std::uint64_t memory) {
  return static_cast<std::int64_t>(std::min(memory / 10, std::uint64_t{8} << 30));
}

class Ledger;

/// The ledger of this process. A forked child starts a new one.
Ledger& ledger();

/// A part of the ledger, given back when this ends. But for moves, it is thread-safe.
class Reservation {
 public:
  /// As grow.
  explicit Reservation(Expense kind, Amount amount = {}, Ledger& from = ledger());
  Reservation(Reservation&& other) noexcept;
  Reservation& operator=(Reservation&& other) noexcept;
  ~Reservation();

  /// It may reclaim and wait, so the caller must hold no lock that a reclaimer takes. It runs the
  /// thread's poll, and throws `out_of_memory` or `limit`.
  void grow(Amount more);

  /// As grow, for a need that has a smaller alternative. It reclaims, but does not wait.
  bool grow_unless_refused(Amount more);

  /// Takes only what is free. It is for what can be done without, and may be called under any lock.
  bool try_grow(Amount more);

  /// Counts memory that is there already, whether or not there is room for it.
  void add_existing(std::uint64_t bytes);

  void shrink(Amount less);
  void release();

  /// Moves a part into a reservation of its own.
  Reservation split(Amount part, Expense kind);

  /// Says that so many more bytes of a segment now show in the machine's own figures.
  void note_written(std::uint64_t bytes);

  Amount amount() const;

 private:
  friend Ledger;

  Ledger* ledger_;
  Expense kind_;
  Amount amount_;
  std::int64_t written_ = 0;
};

/// An owner of reservations that it can give up.
struct Reclaimer {
  Expense kind;
  /// Frees what is idle until that comes to `wanted`, and returns how much it was. In a trial it
  /// only counts. It must not wait for long, nor reserve anything.
  std::function<Amount(Amount wanted, bool is_trial)> reclaim;
  /// Who keeps the rest from being idle, for a refusal. Empty if nobody does.
  std::function<std::string()> describe_holders{};
};

struct LedgerState {
  std::array<Amount, kExpenseNames.size()> by_kind{};
  /// Measured: what the process has beyond its reservations, such as its libraries' memory.
  Amount other{};
  std::uint64_t descriptor_limit = 0;
  std::uint64_t waiting = 0;
  std::uint64_t refusals = 0;
};

/// Thread-safe.
class Ledger {
 public:
  using Gauge = std::function<MemoryState()>;

  explicit Ledger(Gauge gauge);

  /// The most that segments may take. By default it is 80% of the memory, as that is at the time.
  void set_budget(std::optional<std::uint64_t> bytes);

  /// The budget that was set, or else as much of the default as the machine has room for.
  std::uint64_t budget();

  /// What the budget comes to when nothing else takes memory.
  std::uint64_t largest_budget();

  /// The bytes that a large reservation could have now, with nothing reclaimed.
  std::uint64_t room(Expense kind);

  /// The reclaimer is used for as long as the result exists.
  [[nodiscard]] std::shared_ptr<void> add(Reclaimer reclaimer);

  /// Reclaims segments and indexes if the machine has run low, or the budget has shrunk.
  void relieve();

  LedgerState state();

 private:
  friend Reservation;
  friend Ledger& ledger();
  using Clock = std::chrono::steady_clock;
  using Lock = std::unique_lock<std::mutex>;

  struct Account {
    Amount used;
    /// Those who wait, in turn. Only the first is woken.
    std::list<std::condition_variable*> queue;
    Clock::time_point last_served{};
  };

  /// What is missing. A number is not positive where nothing is.
  struct Lack {
    Amount overall;
    /// Of the share that segments may take.
    Amount of_budget;

    bool has_any() const { return overall.has_any() || of_budget.has_any(); }
  };

  /// The outcome of making room.
  struct Search {
    bool can_fit = false;
    /// Whether it is worth trying again at once.
    bool has_gained = false;
    /// If it cannot fit: what would be missing even without `idle`.
    Lack lack{};
    Amount idle{};
  };

  Account& account(Expense kind) { return accounts_[static_cast<std::size_t>(kind)]; }
  void measure(Clock::duration max_age);
  std::int64_t ceiling() const;
  Amount room_for(Expense kind, bool is_small);
  Lack lack_of(Expense kind, Amount wanted);
  Amount passing();
  bool take(Reservation& reservation, Amount more);
  void give_back(Reservation& reservation, Amount less);
  void grow(Reservation& reservation, Amount more);
  Search make_room(Expense kind, Amount wanted, Amount due);
  void trim_heap();
  Amount reclaim(Lack& lack, bool is_trial, Expense last);
  [[noreturn]] void refuse(Expense kind, Amount wanted, const Search& search);
  std::string holders_of(Expense kind);

  const Gauge gauge_;
  std::atomic<Clock::time_point> measured_at_{};
  std::mutex gauge_mutex_;

  std::shared_mutex reclaimers_mutex_;
  std::list<Reclaimer> reclaimers_;

  std::mutex mutex_;
  std::array<Account, kExpenseNames.size()> accounts_;
  Amount used_;
  std::int64_t written_ = 0;
  /// What is reserved by those who wait for more.
  Amount stuck_;
  std::uint64_t refusals_ = 0;
  std::optional<std::int64_t> budget_;
  // As last measured.
  std::int64_t memory_ = 0;
  std::int64_t other_bytes_ = 0;
  std::int64_t least_other_bytes_ = 0;  ///< Since the heap was last trimmed.
  /// What all reservations together could come to, with nothing left to spare.
  Amount capacity_;
  std::int64_t descriptor_limit_ = 0;
};

}  // namespace tensord
