#include "store/os/heap_meter.h"

#include <malloc.h>

#include <algorithm>

namespace tensord {
namespace {

constexpr std::size_t kLargeAllocation = 64 << 10;
/// How far work may run ahead of its reservation. Most calls never get that far.
constexpr std::int64_t kAllowance = 128 << 10;

thread_local HeapMeter* own_meter = nullptr;
/// What this thread has yet to tell its meter.
thread_local std::int64_t untold = 0;

}  // namespace

HeapMeter::Scope::Scope(HeapMeter* meter)
    : outer_(own_meter), poll_([&outer = thread_poll(), meter] {
        outer();
        if (meter != nullptr && meter == own_meter) meter->settle(kAllowance);
      }) {
  if (outer_ != nullptr) outer_->used_ += std::exchange(untold, 0);
  own_meter = meter;
}

HeapMeter::Scope::~Scope() {
  if (own_meter != nullptr) own_meter->used_ += std::exchange(untold, 0);
  own_meter = outer_;
}

HeapMeter::~HeapMeter() { return_freed_memory(peak_); }

HeapMeter* HeapMeter::current() { return own_meter; }

void HeapMeter::settle(std::int64_t allowance) {
  if (is_refused_) rethrow_refusal();
  if (own_meter == this) used_ += std::exchange(untold, 0);
  if (std::abs(used_ - reserved_) <= allowance) return;
  const std::lock_guard lock(mutex_);
  const std::int64_t more = std::max<std::int64_t>(used_, 0) - reserved_;
  try {
    more > 0 ? reservation_.grow({more}) : reservation_.shrink({-more});
  } catch (const std::exception&) {
    refusal_ = std::current_exception();
    is_refused_ = true;
    throw;
  }
  peak_ = std::max(peak_, reserved_ += more);
}

void HeapMeter::add(std::uint64_t bytes) {
  used_ += bytes_amount(bytes).bytes;
  settle(kAllowance);
}

Reservation HeapMeter::keep() {
  settle(0);
  used_ = 0;
  const std::int64_t kept = reserved_.exchange(0);
  peak_ -= kept;
  return reservation_.split({kept}, Expense::indexes);
}

void HeapMeter::rethrow_refusal() {
  const std::lock_guard lock(mutex_);
  if (refusal_) std::rethrow_exception(refusal_);
}

bool HeapMeter::note_allocation(std::size_t bytes) noexcept {
  if (own_meter == nullptr) return true;
  untold += static_cast<std::int64_t>(bytes);
  if (bytes < kLargeAllocation) return true;
  try {
    own_meter->settle(kAllowance);
    return true;
  } catch (const std::exception&) {
    untold -= static_cast<std::int64_t>(bytes);
    return false;
  }
}

void HeapMeter::note_release(std::size_t bytes) noexcept {
  if (own_meter != nullptr) untold -= static_cast<std::int64_t>(bytes);
}

void return_freed_memory(std::int64_t freed) {
  // Until it is returned, the machine counts it as used, and the ledger cannot lend it again.
  if (freed >= 16 << 20) malloc_trim(0);
}

}  // namespace tensord
