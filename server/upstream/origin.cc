#include "server/upstream/origin.h"

#include <thread>

#include "store/base/wait.h"

namespace tensord {
namespace {

using namespace std::chrono_literals;

/// The error's message with "upstream: " before it, unless a daemon further up has added that.
std::string upstream_message(const Error& error) {
  const std::string prefix = "upstream: ";
  return (std::string_view(error.what()).starts_with(prefix) ? "" : prefix) + error.what();
}

}  // namespace

std::optional<Origin::Outage> Origin::outage() {
  const std::lock_guard lock(mutex_);
  // If no attempt has failed for a whole timeout, the origin may have come back, so forget the
  // outage.
  if (outage_ && Clock::now() - outage_->confirmed > timeout_) outage_.reset();
  return outage_;
}

bool Origin::is_down() { return outage().has_value(); }

void Origin::note_contact() {
  const std::lock_guard lock(mutex_);
  outage_.reset();
}

void Origin::note_failure(Clock::time_point attempted, const std::string& cause) {
  const auto now = Clock::now();
  const std::lock_guard lock(mutex_);
  const bool is_silent = now - attempted > 1s || (outage_ && outage_->is_silent);
  outage_ = Outage{outage_ ? outage_->since : attempted, now, is_silent, cause};
}

void Origin::try_once(const Poll& poll, const Attempt& attempt) {
  auto heard = Clock::now();
  // If another request has just failed after a long wait, fail at once rather than wait as long
  // again.
  if (const auto known = outage(); known && known->is_silent && heard - known->confirmed < 500ms) {
    throw Disconnected(known->cause);
  }
  const auto progressed = [&] {
    heard = Clock::now();
    note_contact();
  };
  try {
    attempt({poll, progressed});
    note_contact();
  } catch (const Disconnected& error) {
    const std::string cause = upstream_message(error);
    note_failure(heard, cause);
    throw Disconnected(cause);
  } catch (const Error& error) {
    // A cancellation or a deadline is this side's doing, and says nothing of the origin.
    if (error.code() == ErrorCode::cancelled) throw;
    if (error.code() != ErrorCode::deadline_exceeded) note_contact();
    throw Error(error.code(), upstream_message(error));
  }
}

void Origin::persist(const Poll& poll, const Attempt& attempt) {
  const auto start = Clock::now();
  auto stalled_since = start;
  // The timeout applies only while this is set. An origin that is slow but has not failed is waited
  // for indefinitely.
  std::optional<Disconnected> failure;
  // During an outage, the timeout counts from the outage's start. If that time has already passed,
  // the request still gets one full attempt.
  if (const auto known = outage(); known && start - known->since < timeout_) {
    stalled_since = known->since;
    failure.emplace(known->cause);
  }
  const Poll poll_until_timeout = [&] {
    poll();
    if (!failure || Clock::now() - stalled_since < timeout_) return;
    // A request that began after the timeout had passed does not record its failure. If it did, a
    // steady flow of such requests would keep the outage fresh, and try_once would never try.
    if (start - stalled_since < timeout_) note_failure(Clock::now(), failure->what());
    throw Disconnected(*failure);
  };
  const Attempt watched = [&](const Turn& turn) {
    const auto progressed = [&] {
      stalled_since = Clock::now();
      failure.reset();
      turn.progressed();
    };
    attempt({turn.poll, progressed});
  };
  while (true) {
    try {
      return try_once(poll_until_timeout, watched);
    } catch (const Disconnected& error) {
      if (!failure) failure = error;
    }
    if (const auto known = outage()) stalled_since = std::min(stalled_since, known->since);
    for (const auto retry_at = Clock::now() + 200ms; Clock::now() < retry_at;) {
      poll_until_timeout();
      std::this_thread::sleep_for(kPollInterval);
    }
  }
}

}  // namespace tensord
