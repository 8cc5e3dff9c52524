#include "server/upstream.h"

#include <map>
#include <mutex>

#include "server/upstream_snapshot.h"
#include "store/tensor/fail.h"
#include "store/tensor/text.h"

namespace tensord {
namespace {

class Upstream final : public Source {
 public:
  explicit Upstream(const ConnectOptions& options) : origin_(std::make_shared<Link>(options)) {}

  Opened open(const std::string& name, const std::string& version, const Lookup& lookup) override {
    v1::OpenRequest request;
    request.set_checkpoint(name);
    request.set_version(version);
    sign(request, lookup);
    Held held;
    try {
      held = origin_->hold(request, briefly(lookup.poll));
    } catch (const Error& error) {
      const auto last = find(latest_, name);
      const bool is_last = last && (version.empty() || version == last->version());
      // What this host has of it goes on working without the origin, or with another replica.
      if (is_last && (is_outage(error) || !version.empty())) return {name, last};
      fail(is_outage(error) ? ErrorCode::unavailable : error.code(), "upstream: {}", error.what());
    }

    // A replica's copy is the same checkpoint, and shares what has been fetched of it.
    std::shared_ptr<const UpstreamSnapshot> snapshot = find(latest_, name);
    if (!snapshot || !snapshot->adopt(held)) {
      snapshot = find(by_version_, held.reply.version());
      if (!snapshot || !snapshot->adopt(held)) {
        snapshot =
            std::make_shared<const UpstreamSnapshot>(origin_, name, std::move(held), lookup.poll);
      }
    }
    const std::lock_guard lock(mutex_);
    for (Snapshots* snapshots : {&by_version_, &latest_}) {
      if (snapshots->size() % 64 != 0) continue;
      std::erase_if(*snapshots, [](const auto& item) { return item.second.expired(); });
    }
    by_version_[snapshot->version()] = snapshot;
    if (version.empty()) latest_[name] = snapshot;
    return {name, snapshot};
  }

  std::vector<std::string> list(const Lookup& lookup) override {
    v1::ListCheckpointsRequest request;
    sign(request, lookup);
    return origin_->list_checkpoints(request, {.on_wait = lookup.poll});
  }

 private:
  using Snapshots = std::map<std::string, std::weak_ptr<const UpstreamSnapshot>>;

  static CallOptions briefly(const Poll& poll) {
    return {.deadline = std::chrono::steady_clock::now() + kOutageLimit, .on_wait = poll};
  }

  template <typename Request>
  void sign(Request& request, const Lookup& lookup) const {
    if (std::ranges::find(lookup.via, id_) != lookup.via.end()) {
      fail(ErrorCode::invalid_argument,
           "the request came back to a daemon that had passed it on: the upstreams form a loop");
    }
    request.mutable_via()->Add(lookup.via.begin(), lookup.via.end());
    request.add_via(id_);
  }

  std::shared_ptr<const UpstreamSnapshot> find(const Snapshots& snapshots, const std::string& key) {
    const std::lock_guard lock(mutex_);
    const auto found = snapshots.find(key);
    return found == snapshots.end() ? nullptr : found->second.lock();
  }

  const std::uint64_t id_ = unique_id();
  const std::shared_ptr<Link> origin_;
  std::mutex mutex_;
  Snapshots by_version_;
  Snapshots latest_;  ///< By name.
};

}  // namespace

std::unique_ptr<Source> make_upstream(const ConnectOptions& origin) {
  if (!lower_case(origin.endpoint).starts_with("grpc")) {
    fail(ErrorCode::invalid_argument,
         "--upstream takes grpc://HOST:PORT or grpcs://HOST:PORT, not {}", quote(origin.endpoint));
  }
  return std::make_unique<Upstream>(origin);
}

}  // namespace tensord
