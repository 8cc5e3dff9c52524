// What all copies of one Checkpoint share: the link, the hold on its version, and the listings
// fetched so far.
#pragma once

#include <atomic>
#include <mutex>
#include <unordered_map>

#include "client/link.h"
#include "tensord/checkpoint.h"

namespace tensord {

/// A value that is made on first use. It takes no lock, because a forked child could inherit a lock
/// in its held state. Threads that race each make a value, and all get the one that was finished
/// first.
template <typename T>
class Lazy {
 public:
  ~Lazy() { delete value_.load(); }

  template <typename Make>
  const T& get(const Make& make) {
    T* value = value_;
    if (value != nullptr) return *value;
    auto made = std::make_unique<T>();
    make(*made);
    return value_.compare_exchange_strong(value, made.get()) ? *made.release() : *value;
  }

 private:
  std::atomic<T*> value_ = nullptr;
};

struct Checkpoint::State {
  State(std::shared_ptr<Link> to, std::shared_ptr<Hold> held);

  const Listing& list(const CallOptions& call);

  /// The tensor's place in the listing, if it is there.
  std::optional<std::size_t> find(const std::string& name, const CallOptions& call);

  const std::shared_ptr<Link> link;
  const std::shared_ptr<Hold> hold;
  const v1::OpenReply& opened;
  std::vector<SourceFile> files;

  Lazy<std::vector<std::string>> names;
  Lazy<Listing> listing;
  Lazy<std::unordered_map<std::string_view, std::size_t>> places;
  Lazy<std::unordered_map<std::string_view, const QuantisedWeight*>> weights;
  Lazy<std::map<std::string, std::string>> metadata;
};

}  // namespace tensord
