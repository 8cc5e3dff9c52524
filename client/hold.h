// Keeps a version open at the daemon, and takes the hold again when it has been lost.
#pragma once

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "client/transport/transport.h"
#include "proto/messages.h"

namespace tensord {

class Link;

/// An open version, which the daemon keeps while this exists, even if its files are replaced.
///
/// The daemon forgets a hold when it restarts and, over gRPC, when the connection drops.
/// Thread-safe. It must not outlive its link.
class Hold {
 public:
  Hold(Link& link, v1::OpenRequest request, const CallOptions& call);

  /// The daemon's answer to the first request.
  const v1::OpenReply& opened() const { return opened_; }

  /// The id of the daemon that last gave the hold.
  std::uint64_t daemon() const { return daemon_; }

  /// Call this after a request about this version, with the id of the daemon that answered. It
  /// renews the hold if that daemon is a new one, or if the lease has ended.
  void renew_if_lost(std::uint64_t answering, const CallOptions& call);

  /// Renews the hold if its lease has ended. Returns false if the daemon is out of reach.
  bool renew_if_ended(const CallOptions& call);

 private:
  bool renew(const CallOptions& call);

  Link& link_;
  v1::OpenReply opened_;
  std::atomic<std::uint64_t> daemon_;
  /// Guards the members below. It is only ever tried and never waited for, so a forked child that
  /// inherits it locked does not hang.
  std::mutex mutex_;
  std::unique_ptr<Lease> lease_;
  bool is_gone_ = false;
};

/// Over gRPC, a hold ends when its connection drops. This renews such holds from a background
/// thread, which starts with the first watch(). Without it, an open but idle checkpoint would lose
/// its version as soon as its file was replaced.
class HoldWatcher {
 public:
  void watch(const std::shared_ptr<Hold>& hold);

 private:
  void run(const std::stop_token& stop);

  std::mutex mutex_;
  std::vector<std::weak_ptr<Hold>> holds_;
  std::condition_variable_any stopped_;
  std::jthread thread_;
};

}  // namespace tensord
