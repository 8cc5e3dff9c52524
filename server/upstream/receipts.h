// A node, which is a daemon with --upstream, keeps a digest of everything that it fetches. If the
// origin later has another copy of the checkpoint, the node compares digests to learn whether it
// can go on with that copy.
#pragma once

#include <set>
#include <string>
#include <tuple>
#include <vector>

#include "client/link.h"

namespace tensord {

/// A digest of what one Fetch delivered. Another copy of the checkpoint holds those bytes if it
/// gives the same digest for the same request.
struct Receipt {
  /// A serialised FetchRequest that names no checkpoint.
  std::string request;
  /// How much of the stream arrived. 0 stands for all of it.
  std::uint64_t bytes = 0;
  std::string digest{};

  /// Has the daemon compute the digest for the copy that it has opened. No tensor is sent.
  std::string digest_at(Link& link, const v1::OpenReply& opened, const Poll& poll) const;

  bool operator<(const Receipt& other) const {
    return std::tie(request, bytes, digest) < std::tie(other.request, other.bytes, other.digest);
  }
};

/// The receipts for all that a node has fetched of one checkpoint. Not thread-safe.
class Receipts {
 public:
  /// Once the receipts take kMaxBytes, further ones are dropped and is_complete() is false for
  /// good.
  void add(Receipt receipt);

  bool is_complete() const { return bytes_ <= kMaxBytes; }

  /// In the order of their adding, each once. A reference lasts as long as this object.
  std::size_t size() const { return in_order_.size(); }
  const Receipt& operator[](std::size_t place) const { return *in_order_[place]; }

 private:
  /// Enough for a batch of a million tensors, or for 300 GB streamed in pieces of 1 MiB.
  static constexpr std::uint64_t kMaxBytes = 96 << 20;

  std::set<Receipt> receipts_;
  std::vector<const Receipt*> in_order_;
  std::uint64_t bytes_ = 0;
};

}  // namespace tensord
