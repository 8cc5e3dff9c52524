#include "server/upstream/upstream.h"

#include <map>
#include <mutex>

#include "server/upstream/snapshot.h"
#include "store/base/fail.h"
#include "store/base/text.h"
#include "store/base/unique_id.h"
#include "store/base/wait.h"
#include "store/base/weak_map.h"

namespace tensord {
namespace {

using namespace std::chrono_literals;

class Upstream final : public Source {
 public:
  Upstream(const ConnectOptions& options, std::chrono::seconds timeout, HasResults has_results)
      : origin_(std::make_shared<Origin>(options, timeout)), has_results_(std::move(has_results)) {}

  Opened open(const std::string& name, const std::string& version, const Lookup& lookup) override {
    v1::OpenRequest request;
    request.set_checkpoint(name);
    request.set_version(version);
    sign(request, lookup);
    request.set_variant(lookup.variant);
    std::optional<Origin::Clock::time_point> deadline;
    Opened opened{name, nullptr, /*is_current=*/version.empty()};
    const auto ask = [&](const Origin::Turn& turn) {
      const auto hold = origin_->link().hold(request, {.deadline = deadline, .on_wait = turn.poll});
      // The origin names the variant's own file, by which later calls find it.
      if (!lookup.variant.empty()) opened.name = hold->opened().checkpoint();
      opened.snapshot = snapshot_of(opened.name, version.empty(), hold, turn.poll);
    };
    const SnapshotPtr last = lookup.variant.empty() ? find(latest_, name) : nullptr;
    if (!last || last->content()->is_outdated() ||
        (!version.empty() && version != last->version())) {
      origin_->persist(lookup.poll, ask);
      return opened;
    }
    // This node already has the checkpoint and can serve it without the origin, so it makes one
    // attempt only, and falls back on what it has.
    deadline = Origin::Clock::now() + (origin_->is_down() ? 1s : origin_->timeout());
    try {
      origin_->try_once(lookup.poll, ask);
    } catch (const Error& error) {
      if (error.code() != ErrorCode::unavailable && error.code() != ErrorCode::deadline_exceeded) {
        throw;
      }
      opened.snapshot = last;
    }
    return opened;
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
  using SnapshotPtr = std::shared_ptr<const UpstreamSnapshot>;
  using Snapshots = WeakMap<std::map<std::string, std::weak_ptr<const UpstreamSnapshot>>>;

  /// Adds this daemon to the list of those that the request has passed, which detects loops.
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

  SnapshotPtr find(const Snapshots& snapshots, const std::string& key) {
    const std::lock_guard lock(mutex_);
    const auto found = snapshots.find(key);
    return found == snapshots.end() ? nullptr : found->second.lock();
  }

  /// The content that this node already has, if the origin's copy under `hold` has the same bytes.
  /// Otherwise new content.
  std::shared_ptr<UpstreamContent> content_of(const std::string& name,
                                              const std::shared_ptr<Hold>& hold, const Poll& poll) {
    for (const SnapshotPtr& known :
         {find(by_version_, hold->opened().version()), find(latest_, name)}) {
      if (known && known->content()->adopt(hold, poll)) return known->content();
    }
    const bool inherits = has_results_(UpstreamContent::key_of_copy(hold->opened().version()));
    return std::make_shared<UpstreamContent>(origin_, name, hold, inherits, poll);
  }

  /// The snapshot of the origin's copy under `hold`. When several callers ask at once, one fetches
  /// the index and all get the same snapshot.
  SnapshotPtr snapshot_of(const std::string& name, bool is_latest,
                          const std::shared_ptr<Hold>& hold, const Poll& poll) {
    const std::string& copy = hold->opened().version();
    const auto turn = turns_.take(copy, poll);
    const auto content = content_of(name, hold, poll);
    // This version string may already name other content, which workers still use. If so, add "+"
    // until it is unique.
    std::string version = copy;
    SnapshotPtr snapshot;
    while ((snapshot = find(by_version_, version)) && snapshot->content() != content)
      version += '+';
    if (!snapshot) snapshot = std::make_shared<const UpstreamSnapshot>(content, copy, version);
    const std::lock_guard lock(mutex_);
    by_version_[version] = snapshot;
    if (is_latest) latest_[name] = snapshot;
    by_version_.prune();
    latest_.prune();
    return snapshot;
  }

  const std::uint64_t id_ = unique_id();
  const std::shared_ptr<Origin> origin_;
  const HasResults has_results_;
  Turns<std::string> turns_;  ///< At fetching an index, by version.
  std::mutex mutex_;
  Snapshots by_version_;
  Snapshots latest_;  ///< By name.
};

}  // namespace

std::unique_ptr<Source> make_upstream(const ConnectOptions& origin, std::chrono::seconds timeout,
                                      HasResults has_results) {
  if (!lower_case(origin.endpoint).starts_with("grpc")) {
    fail(ErrorCode::invalid_argument,
         "--upstream takes grpc://HOST:PORT or grpcs://HOST:PORT, not {}", quote(origin.endpoint));
  }
  ConnectOptions impatient = origin;
  impatient.wait = 0s;  // Origin does the waiting.
  return std::make_unique<Upstream>(impatient, timeout, std::move(has_results));
}

}  // namespace tensord
