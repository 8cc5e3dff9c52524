#include "client/hold.h"

#include "client/link.h"
#include "store/base/fail.h"

namespace tensord {

using namespace std::chrono_literals;

Hold::Hold(Link& link, v1::OpenRequest request, const CallOptions& call) : link_(link) {
  lease_ = link_.lease(std::move(request), opened_, call);
  daemon_ = opened_.daemon();
}

void Hold::renew_if_lost(std::uint64_t answering, const CallOptions& call) {
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (lock && (answering != daemon_ || lease_->has_ended())) renew(call);
}

bool Hold::renew_if_ended(const CallOptions& call) {
  const std::unique_lock lock(mutex_, std::try_to_lock);
  return !lock || is_gone_ || !lease_->has_ended() || renew(call);
}

// A failure is not thrown from here, because the next call about the version will report it.
bool Hold::renew(const CallOptions& call) {
  auto request = about<v1::OpenRequest>(opened_);
  request.set_renewal(true);
  try {
    v1::OpenReply reply;
    lease_ = link_.lease(std::move(request), reply, call);
    daemon_ = reply.daemon();
    is_gone_ = false;
    return true;
  } catch (const Error& error) {
    return is_gone_ = is_gone(error);
  }
}

void HoldWatcher::watch(const std::shared_ptr<Hold>& hold) {
  const std::lock_guard lock(mutex_);
  holds_.push_back(hold);
  if (!thread_.joinable()) thread_ = std::jthread([this](const auto& stop) { run(stop); });
}

void HoldWatcher::run(const std::stop_token& stop) {
  bool is_reachable = true;
  std::unique_lock lock(mutex_);
  // Checking a hold takes microseconds. Pausing a millisecond longer for each keeps this thread
  // nearly idle, however many there are.
  const auto pause = [&] { return (is_reachable ? 100ms : 500ms) + 1ms * holds_.size(); };
  while (!stopped_.wait_for(lock, stop, pause(), [&] { return stop.stop_requested(); })) {
    std::erase_if(holds_, [](const auto& hold) { return hold.expired(); });
    const std::vector<std::weak_ptr<Hold>> holds = holds_;
    lock.unlock();
    is_reachable = std::ranges::all_of(holds, [&](const std::weak_ptr<Hold>& weak) {
      const std::shared_ptr<Hold> hold = weak.lock();
      return !hold || hold->renew_if_ended({.stop = stop});
    });
    lock.lock();
  }
}

}  // namespace tensord
