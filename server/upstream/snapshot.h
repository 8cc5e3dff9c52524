#pragma once

#include "server/upstream/content.h"

namespace tensord {

/// Upstream content under one version. Content that moves to another copy has a snapshot for each
/// of the two versions, and they share its results in the cache.
class UpstreamSnapshot final : public Snapshot {
 public:
  /// `copy` is the origin's version, and `version` this daemon's name for it.
  UpstreamSnapshot(std::shared_ptr<UpstreamContent> content, std::string copy, std::string version)
      : content_(std::move(content)), copy_(std::move(copy)), version_(std::move(version)) {}

  const std::shared_ptr<UpstreamContent>& content() const { return content_; }

  const Index& index() const override { return content_->index(); }
  std::uint64_t index_bytes() const override { return content_->index_bytes(); }
  const std::string& version() const override { return version_; }
  const std::string& content_key() const override { return content_->key(); }
  std::string lasting_key() const override { return content_->lasting_key(); }
  std::string name() const override { return content_->name(); }
  void keep_to_version() const override { content_->keep_to(copy_); }

  /// Asks the origin now and then. An idle hold would keep a deleted file on its disk for ever.
  State state() const override {
    content_->refresh();
    return content_->is_outdated() ? State::outdated : State::current;
  }

  /// Only tiny tensors are fetched without being asked for.
  std::uint64_t largest_neighbour() const override { return 16 << 10; }

  void read(const ReadRequest& request) const override;
  void verify(const Poll& poll) const override { content_->verify(poll); }

 private:
  const std::shared_ptr<UpstreamContent> content_;
  const std::string copy_;
  const std::string version_;
};

}  // namespace tensord
