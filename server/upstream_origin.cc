#include "server/upstream_origin.h"

#include <thread>

#include "store/os/wait.h"

namespace tensord {
namespace {

using namespace std::chrono_literals;

/// The error's message, which says once that it is from upstream, however far up that is.
std::string blame(const Error& error) {
  const std::string prefix = "upstream: ";
  return (std::string_view(error.what()).starts_with(prefix) ? "" : prefix) + error.what();
}

}  // namespace

std::optional<Origin::Outage> Origin::outage() {
  const std::lock_guard lock(mutex_);
  // An outage that nobody has run into for so long may have ended unseen.
  if (outage_ && Clock::now() - outage_->confirmed > timeout_) outage_.reset();
  return outage_;
}

bool Origin::is_down() { return outage().has_value(); }

void Origin::note_contact() {
  const std::lock_guard lock(mutex_);
  outage_.reset();
}

// A refused connection fails at once, and can be tried by everyone. A dead link takes seconds to
// show, which the requests that come right after are spared.
void Origin::note_failure(Clock::time_point silent_since, const std::string& cause) {
  const auto now = Clock::now();
  const std::lock_guard lock(mutex_);
  outage_ = Outage{outage_ ? outage_->since : silent_since, now,
                   now + (now - silent_since > 1s ? 500ms : 0ms), cause};
}

void Origin::try_once(const Poll& poll, const Attempt& attempt) {
  auto heard = Clock::now();
  if (const auto known = outage(); known && heard < known->presumed_until) {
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
    const std::string cause = blame(error);
    note_failure(heard, cause);
    throw Disconnected(cause);
  } catch (const Error& error) {
    // A cancellation or a deadline is this side's doing, and says nothing of the origin.
    if (error.code() == ErrorCode::cancelled) throw;
    if (error.code() != ErrorCode::deadline_exceeded) note_contact();
    throw Error(error.code(), blame(error));
  }
}

void Origin::persist(const Poll& poll, const Attempt& attempt) {
  auto stalled_since = Clock::now();
  // Only after a failure does the time count: an origin that is merely slow is waited for.
  std::optional<Disconnected> failure;
  const Poll poll_until_timeout = [&] {
    poll();
    if (failure && Clock::now() - stalled_since >= timeout_) throw Disconnected(*failure);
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
