#include "server/upstream.h"

#include <map>
#include <mutex>

#include "server/upstream_snapshot.h"
#include "store/os/unique_id.h"
#include "store/os/wait.h"
#include "store/os/weak_map.h"
#include "store/tensor/fail.h"
#include "store/tensor/text.h"

namespace tensord {
namespace {

using namespace std::chrono_literals;

class Upstream final : public Source {
 public:
  Upstream(const ConnectOptions& options, std::chrono::seconds timeout)
      : origin_(std::make_shared<Origin>(options, timeout)) {}

  Opened open(const std::string& name, const std::string& version, const Lookup& lookup) override {
    v1::OpenRequest request;
    request.set_checkpoint(name);
    request.set_version(version);
    sign(request, lookup);
    std::optional<Origin::Clock::time_point> deadline;
    Shared snapshot;
    const auto ask = [&](const Origin::Turn& turn) {
      const Held held = origin_->link().hold(request, {.deadline = deadline, .on_wait = turn.poll});
      snapshot = snapshot_of(request, held, turn.poll);
    };

    const Shared last = find(latest_, name, version);
    if (!last || last->is_outdated()) {
      origin_->persist(lookup.poll, ask);
      return {name, snapshot};
    }
    // What this host has goes on working without the origin, which so is not waited for.
    deadline = Origin::Clock::now() + (origin_->is_down() ? 1s : origin_->timeout());
    try {
      origin_->try_once(lookup.poll, ask);
    } catch (const Error& error) {
      if (error.code() != ErrorCode::unavailable && error.code() != ErrorCode::deadline_exceeded) {
        throw;
      }
      snapshot = last;
    }
    return {name, snapshot};
  }

  std::vector<std::string> list(const Lookup& lookup) override {
    v1::ListCheckpointsRequest request;
    sign(request, lookup);
    std::vector<std::string> names;
    origin_->persist(lookup.poll, [&](const Origin::Turn& turn) {
      names = origin_->link().list_checkpoints(request, {.on_wait = turn.poll});
    });
    return names;
  }

 private:
  using Shared = std::shared_ptr<const UpstreamSnapshot>;
  using Snapshots = WeakMap<std::map<std::string, std::weak_ptr<const UpstreamSnapshot>>>;

  template <typename Request>
  void sign(Request& request, const Lookup& lookup) const {
    if (std::ranges::find(lookup.via, id_) != lookup.via.end()) {
      fail(ErrorCode::invalid_argument,
           "the request came back to a daemon that had passed it on: the upstreams form a loop. "
           "Take --upstream off one of them.");
    }
    request.mutable_via()->Add(lookup.via.begin(), lookup.via.end());
    request.add_via(id_);
  }

  /// The snapshot under `key`, if it is alive and answers to `version`, which may be empty.
  Shared find(const Snapshots& snapshots, const std::string& key, const std::string& version) {
    std::unique_lock lock(mutex_);
    const auto found = snapshots.find(key);
    const Shared snapshot = found == snapshots.end() ? nullptr : found->second.lock();
    lock.unlock();
    const bool answers = snapshot && (version.empty() || version == snapshot->version() ||
                                      version == portable_part(snapshot->version()));
    return answers ? snapshot : nullptr;
  }

  /// The one snapshot of what the origin answered. Of those that ask at once, one fetches the
  /// index.
  Shared snapshot_of(const v1::OpenRequest& request, const Held& held, const Poll& poll) {
    const std::string& name = request.checkpoint();
    const std::string& version = held.reply.version();
    const auto turn = turns_.take(version, poll);
    // A replica's copy is the same checkpoint, and shares what has been fetched of it.
    Shared snapshot = find(latest_, name, request.version());
    if (!snapshot || !snapshot->adopt(held)) snapshot = find(by_version_, version, "");
    if (!snapshot || !snapshot->adopt(held)) {
      snapshot = std::make_shared<const UpstreamSnapshot>(origin_, name, held, poll);
    }

    const std::lock_guard lock(mutex_);
    by_version_[snapshot->version()] = snapshot;
    if (request.version().empty()) latest_[name] = snapshot;
    by_version_.prune();
    latest_.prune();
    return snapshot;
  }

  const std::uint64_t id_ = unique_id();
  const std::shared_ptr<Origin> origin_;
  Turns<std::string> turns_;  ///< At fetching an index, by version.
  std::mutex mutex_;
  Snapshots by_version_;
  Snapshots latest_;  ///< By name.
};

}  // namespace

std::unique_ptr<Source> make_upstream(const ConnectOptions& origin, std::chrono::seconds timeout) {
  if (!lower_case(origin.endpoint).starts_with("grpc")) {
    fail(ErrorCode::invalid_argument,
         "--upstream takes grpc://HOST:PORT or grpcs://HOST:PORT, not {}", quote(origin.endpoint));
  }
  return std::make_unique<Upstream>(origin, timeout);
}

}  // namespace tensord
