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

  /// For after a call about this version, which the daemon with that id answered.
  void renew_if_lost(std::uint64_t answering, const CallOptions& call);

  /// For when there has been no call. Returns false if the daemon is out of reach.
  bool renew_if_ended(const CallOptions& call);

 private:
  bool renew(const CallOptions& call);

  Link& link_;
  v1::OpenReply opened_;
  std::atomic<std::uint64_t> daemon_;
  /// Held while the lease is looked at or renewed. Nobody waits for it, so a fork may leave it
  /// held.
  std::mutex mutex_;
  std::unique_ptr<Lease> lease_;
  bool is_gone_ = false;
};

/// Renews holds whose calls have ended, on a thread that starts with the first. Without it, a
/// checkpoint that is open but idle would lose its version to the next rename.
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
