#include "store/os/ledger.h"

#include <malloc.h>
#include <pthread.h>

#include <algorithm>

#include "store/base/fail.h"
#include "store/base/wait.h"
#include "store/os/heap_meter.h"

namespace tensord {
namespace {

using namespace std::chrono_literals;

struct Terms {
  /// What it leaves for the kinds that need it more, in sixteenths of the reserve.
  std::int64_t leaves_bytes;
  std::int64_t leaves_descriptors;
  /// How long it waits while no other of its kind is served.
  std::chrono::seconds patience;
};

// Work takes a request, then a buffer, then a decoder. Each leaves room for the next.
constexpr std::array<Terms, kExpenseNames.size()> kTerms{{
    {16, 16, 1s},  // segments
    {12, 16, 1s},  // indexes
    {12, 8, 0s},   // connections
    {12, 4, 10s},  // requests
    {12, 2, 10s},  // read_ahead
    {8, 2, 10s},   // buffers
    {2, 0, 10s},   // decoders
}};

/// A need up to this size is met almost to the last, so that small calls work when memory is short.
constexpr std::int64_t kSmallBytes = 256 << 10;
/// The other kinds share out the segments' margin or, on a large machine, the end of it.
constexpr std::int64_t kMaxReserve = 512 << 20;
/// For the standard streams, listeners, libraries, and files that are open for an instant.
constexpr std::int64_t kUncountedDescriptors = 24;

const Terms& terms_of(Expense kind) { return kTerms[static_cast<std::size_t>(kind)]; }

Amount larger_of(Amount one, Amount other) {
  return {std::max(one.bytes, other.bytes), std::max(one.descriptors, other.descriptors)};
}

}  // namespace

// It is never destroyed, because detached threads may outlive main().
Ledger& ledger() {
  static std::atomic<Ledger*> current = nullptr;
  [[maybe_unused]] static const int registered =
      pthread_atfork([] { ledger().mutex_.lock(); }, [] { ledger().mutex_.unlock(); },
                     [] {
                       // The child may still end reservations in its parent's ledger, but has none
                       // of the waiters.
                       Ledger& parents = *current.exchange(nullptr);
                       for (Ledger::Account& account : parents.accounts_) account.queue.clear();
                       parents.mutex_.unlock();
                     });
  Ledger* known = current;
  if (known != nullptr) return *known;
  auto fresh = std::make_unique<Ledger>([gauge = MemoryGauge()] { return gauge.read(); });
  return current.compare_exchange_strong(known, fresh.get()) ? *fresh.release() : *known;
}

Reservation::Reservation(Expense kind, Amount amount, Ledger& from) : ledger_(&from), kind_(kind) {
  grow(amount);
}

Reservation::Reservation(Reservation&& other) noexcept
    : ledger_(other.ledger_),
      kind_(other.kind_),
      amount_(std::exchange(other.amount_, {})),
      written_(std::exchange(other.written_, 0)) {}

Reservation& Reservation::operator=(Reservation&& other) noexcept {
  Reservation taken(std::move(other));
  std::swap(ledger_, taken.ledger_);
  std::swap(kind_, taken.kind_);
  std::swap(amount_, taken.amount_);
  std::swap(written_, taken.written_);
  return *this;
}

Reservation::~Reservation() {
  if (amount_.has_any()) release();
}

void Reservation::grow(Amount more) {
  if (more.has_any()) ledger_->grow(*this, more);
}

bool Reservation::grow_unless_refused(Amount more) {
  ledger_->measure(kPollInterval);
  while (!try_grow(more)) {
    if (!ledger_->make_room(kind_, more, {}).has_gained) return false;
  }
  return true;
}

bool Reservation::try_grow(Amount more) {
  const std::lock_guard lock(ledger_->mutex_);
  return ledger_->take(*this, more);
}

void Reservation::add_existing(std::uint64_t bytes) {
  const Amount more = bytes_amount(bytes);
  const std::lock_guard lock(ledger_->mutex_);
  for (Amount* sum :
       {&amount_, &ledger_->account(kind_).used, &ledger_->used_, &ledger_->capacity_}) {
    *sum += more;
  }
  if (kind_ != Expense::segments) return;
  written_ += more.bytes;
  ledger_->written_ += more.bytes;
}

void Reservation::shrink(Amount less) {
  const std::lock_guard lock(ledger_->mutex_);
  ledger_->give_back(*this, less);
}

void Reservation::release() {
  const std::lock_guard lock(ledger_->mutex_);
  ledger_->give_back(*this, amount_);
}

Reservation Reservation::split(Amount part, Expense kind) {
  Reservation other(kind, {}, *ledger_);
  const std::lock_guard lock(ledger_->mutex_);
  amount_ -= part;
  ledger_->account(kind_).used -= part;
  other.amount_ = part;
  ledger_->account(kind).used += part;
  return other;
}

void Reservation::note_written(std::uint64_t bytes) {
  const std::lock_guard lock(ledger_->mutex_);
  const std::int64_t more = std::min(bytes_amount(bytes).bytes, amount_.bytes - written_);
  written_ += more;
  ledger_->written_ += more;
}

Amount Reservation::amount() const {
  const std::lock_guard lock(ledger_->mutex_);
  return amount_;
}

Ledger::Ledger(Gauge gauge) : gauge_(std::move(gauge)) { measure({}); }

// The machine's figures include what this process has touched, but not what it has only reserved.
// Adding the former back gives a capacity that reservations can be counted against.
void Ledger::measure(Clock::duration max_age) {
  const auto now = Clock::now();
  if (now - measured_at_.load() < max_age) return;
  const std::lock_guard turn(gauge_mutex_);
  if (now - measured_at_.load() < max_age) return;
  const auto began = Clock::now();
  Lock lock(mutex_);
  const std::int64_t written_before = written_;
  lock.unlock();
  MemoryState state;
  try {
    state = gauge_();
  } catch (const Error& error) {
    if (error.code() == ErrorCode::limit && memory_ > 0) return;  // The last reading must do.
    throw;
  }
  const auto limit = static_cast<std::int64_t>(descriptor_limit());
  measured_at_ = began;

  lock.lock();
  const auto own = static_cast<std::int64_t>(state.own);
  // Work under way may have touched all of its reservations, or none.
  const std::int64_t reserved = used_.bytes - account(Expense::segments).used.bytes;
  other_bytes_ = std::clamp(other_bytes_, own - reserved, own - reserved + passing().bytes);
  other_bytes_ = std::max<std::int64_t>(other_bytes_, 0);
  least_other_bytes_ = std::min(least_other_bytes_, other_bytes_);
  memory_ = static_cast<std::int64_t>(state.total);
  descriptor_limit_ = limit;
  capacity_ = {static_cast<std::int64_t>(state.available) + std::min(written_before, written_) +
                   own - other_bytes_,
               limit - kUncountedDescriptors};
}

std::int64_t Ledger::ceiling() const { return budget_.value_or(memory_ / 5 * 4); }

Amount Ledger::passing() {
  return used_ - account(Expense::segments).used - account(Expense::indexes).used -
         account(Expense::connections).used;
}

Amount Ledger::room_for(Expense kind, bool is_small) {
  const Terms& terms = terms_of(kind);
  const std::int64_t margin = margin_of(memory_);
  const std::int64_t sixteenth = std::min(margin, kMaxReserve) / 16;
  const Amount left{
      kind == Expense::segments ? margin : sixteenth * (is_small ? 1 : terms.leaves_bytes),
      capacity_.descriptors / 4 * terms.leaves_descriptors / 16};
  return capacity_ - used_ - left;
}

Ledger::Lack Ledger::lack_of(Expense kind, Amount wanted) {
  const auto beyond = [&](Amount room) {
    return Amount{wanted.bytes > 0 ? wanted.bytes - room.bytes : 0,
                  wanted.descriptors > 0 ? wanted.descriptors - room.descriptors : 0};
  };
  Lack lack{beyond(room_for(kind, wanted.bytes <= kSmallBytes)), {}};
  if (kind == Expense::segments) {
    lack.of_budget = beyond(Amount{ceiling(), descriptor_limit_ / 2} - account(kind).used);
  }
  return lack;
}

bool Ledger::take(Reservation& reservation, Amount more) {
  if (lack_of(reservation.kind_, more).has_any()) return false;
  reservation.amount_ += more;
  account(reservation.kind_).used += more;
  used_ += more;
  return true;
}

void Ledger::give_back(Reservation& reservation, Amount less) {
  reservation.amount_ -= less;
  account(reservation.kind_).used -= less;
  used_ -= less;
  const std::int64_t written = std::min(reservation.written_, reservation.amount_.bytes);
  written_ -= std::exchange(reservation.written_, written) - written;
  for (const Account& each : accounts_) {
    if (!each.queue.empty()) each.queue.front()->notify_one();
  }
}

void Ledger::grow(Reservation& reservation, Amount more) {
  // What the gauge and the reclaimers allocate and free is not the caller's.
  const HeapMeter::Scope unmetered(nullptr);
  if (more.bytes > 0) measure(kPollInterval);
  const Expense kind = reservation.kind_;
  Account& line = account(kind);
  Lock lock(mutex_);
  // Those who wait may be waiting for what this one already has, so it goes before them.
  const Amount held = reservation.amount_;
  const bool is_small = kind != Expense::segments && more.bytes <= kSmallBytes;
  const bool goes_first = held.has_any() || (is_small && more.descriptors == 0);
  if ((line.queue.empty() || goes_first || is_small) && take(reservation, more)) return;

  const auto arrived = Clock::now();
  auto next_search = line.queue.empty() || goes_first ? arrived : arrived + kPollInterval;
  std::condition_variable woken;
  const auto place = line.queue.insert(goes_first ? line.queue.begin() : line.queue.end(), &woken);
  stuck_ += held;
  const AtExit leave([&] {
    if (!lock) lock.lock();
    stuck_ -= held;
    line.queue.erase(place);
    if (!line.queue.empty()) line.queue.front()->notify_one();
  });
  while (true) {
    const bool is_turn = goes_first || place == line.queue.begin();
    if (is_turn && take(reservation, more)) break;
    const auto now = Clock::now();
    const bool is_late = now >= std::max(arrived, line.last_served) + terms_of(kind).patience;
    if (is_late || (is_turn && now >= next_search)) {
      // Two who each wait for what the other has would wait in vain.
      const Amount due = is_late ? Amount{} : held.has_any() ? passing() - stuck_ : passing();
      lock.unlock();
      const Search search = make_room(kind, more, due);
      if (!search.can_fit) refuse(kind, more, search);
      lock.lock();
      if (search.has_gained && take(reservation, more)) break;
      if (search.has_gained) continue;  // Another took it.
      next_search = Clock::now() + kPollInterval;
    }
    woken.wait_for(lock, kPollInterval);
    lock.unlock();
    poll_thread();
    lock.lock();
  }
  line.last_served = Clock::now();
}

/// Reclaims for `wanted`, if it can fit once `due` has been given back too.
Ledger::Search Ledger::make_room(Expense kind, Amount wanted, Amount due) {
  const auto current_lack = [&] {
    const std::lock_guard lock(mutex_);
    return lack_of(kind, wanted);
  };
  Search search;
  // Nobody is refused on the word of an old reading.
  for (const auto max_age : {kPollInterval, 0ms}) {
    if (max_age == 0ms && wanted.bytes > 0) trim_heap();
    measure(max_age);
    search.lack = current_lack();
    search.idle = reclaim(search.lack, /*is_trial=*/true, Expense::decoders);
    search.can_fit = !search.lack.of_budget.has_any() && !(search.lack.overall - due).has_any();
    if (!search.can_fit) continue;
    Lack lack = current_lack();
    search.has_gained = !lack.has_any() || reclaim(lack, false, Expense::decoders).has_any();
    break;
  }
  return search;
}

/// Has the allocator give back what it keeps of freed memory, if that has grown.
void Ledger::trim_heap() {
  Lock lock(mutex_);
  if (other_bytes_ < least_other_bytes_ + (2 << 20)) return;
  lock.unlock();
  malloc_trim(0);
  measure({});
  lock.lock();
  least_other_bytes_ = other_bytes_;
}

/// Takes from `lack` what the kinds up to `last` can give, and returns the sum of that.
Amount Ledger::reclaim(Lack& lack, bool is_trial, Expense last) {
  Amount sum;
  const std::shared_lock lock(reclaimers_mutex_);
  for (const Reclaimer& reclaimer : reclaimers_) {
    const bool is_budget = reclaimer.kind == Expense::segments;
    // What must come from segments anyway relieves the rest.
    const Amount wanted = is_budget ? larger_of(lack.overall, lack.of_budget)
                                    : lack.overall - larger_of(lack.of_budget, {});
    if (reclaimer.kind > last || !wanted.has_any()) continue;
    const Amount freed = reclaimer.reclaim(wanted, is_trial);
    lack.overall -= freed;
    if (is_budget) lack.of_budget -= freed;
    sum += freed;
  }
  return sum;
}

std::shared_ptr<void> Ledger::add(Reclaimer reclaimer) {
  const std::lock_guard lock(reclaimers_mutex_);
  const auto after = std::ranges::find_if(
      reclaimers_, [&](const Reclaimer& other) { return other.kind < reclaimer.kind; });
  const auto place = reclaimers_.insert(after, std::move(reclaimer));
  return {nullptr, [this, place](void* /*none*/) {
            const std::lock_guard relock(reclaimers_mutex_);
            reclaimers_.erase(place);
          }};
}

void Ledger::relieve() {
  Lock lock(mutex_);
  if (!(account(Expense::segments).used + account(Expense::indexes).used).has_any()) return;
  // Other programs cannot fill memory faster than this, so a machine with plenty needs few looks.
  constexpr std::int64_t kBytesPerMillisecond = 32 << 20;
  const std::chrono::milliseconds safe(room_for(Expense::segments, false).bytes /
                                       kBytesPerMillisecond);
  lock.unlock();
  measure(std::clamp(safe, kPollInterval, 1000ms));
  lock.lock();
  // Work under way is no reason to evict: it has its own room.
  Lack lack{{-room_for(Expense::segments, false).bytes - passing().bytes, 0},
            {account(Expense::segments).used.bytes - ceiling(), 0}};
  lock.unlock();
  reclaim(lack, /*is_trial=*/false, Expense::indexes);
}

void Ledger::set_budget(std::optional<std::uint64_t> bytes) {
  const std::lock_guard lock(mutex_);
  budget_ = bytes ? std::optional(bytes_amount(*bytes).bytes) : std::nullopt;
}

std::uint64_t Ledger::budget() {
  measure(kPollInterval);
  const std::lock_guard lock(mutex_);
  const std::int64_t room = room_for(Expense::segments, false).bytes + passing().bytes;
  return budget_.value_or(
      std::clamp<std::int64_t>(account(Expense::segments).used.bytes + room, 0, ceiling()));
}

std::uint64_t Ledger::largest_budget() {
  const std::lock_guard lock(mutex_);
  return std::min(ceiling(), memory_);
}

std::uint64_t Ledger::room(Expense kind) {
  const HeapMeter::Scope unmetered(nullptr);
  measure(kPollInterval);
  const std::lock_guard lock(mutex_);
  return std::max<std::int64_t>(room_for(kind, false).bytes, 0);
}

LedgerState Ledger::state() {
  measure({});
  const auto open = static_cast<std::int64_t>(open_descriptors());
  const std::lock_guard lock(mutex_);
  LedgerState state{.other = larger_of({other_bytes_, open - used_.descriptors}, {}),
                    .descriptor_limit = static_cast<std::uint64_t>(descriptor_limit_),
                    .refusals = refusals_};
  for (std::size_t i = 0; i < accounts_.size(); ++i) {
    state.by_kind[i] = accounts_[i].used;
    state.waiting += accounts_[i].queue.size();
  }
  return state;
}

}  // namespace tensord
