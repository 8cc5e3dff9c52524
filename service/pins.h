// Checkpoints whose tensors stay in the cache, whatever else needs the room.
#pragma once

#include <map>
#include <mutex>

#include "store/cache/store.h"

namespace tensord {

struct Pin {
  /// As it was given, so that it follows an alias or a link.
  std::string checkpoint;
  std::optional<DType> dtype{};

  bool operator==(const Pin&) const = default;
  bool operator<(const Pin& other) const {
    return std::tie(checkpoint, dtype) < std::tie(other.checkpoint, other.dtype);
  }
};

/// Thread-safe.
class Pins {
 public:
  struct Listing {
    Pin pin;
    bool is_configured = false;
    /// Of what it keeps. Empty if that is not known yet, or if it keeps nothing.
    std::string content_key{};
    std::vector<std::uint64_t> segments{};
  };

  /// Hears what has become of a pin, once for each change.
  using Report = std::function<void(const Pin& pin, const std::string& news, bool is_trouble)>;

  explicit Pins(Store& store) : store_(store) {}

  /// Builds the checkpoint, and returns the size of its tensors. If that fails, nothing is pinned.
  std::uint64_t add(const Pin& pin, const Monitor& monitor);

  /// Removes the pins of a checkpoint, by any name that leads to it. Throws if it has none.
  void remove(const std::string& checkpoint, const Poll& poll);

  /// Replaces the pins that the config file gave. New ones are built by follow.
  void configure(const std::vector<Pin>& pins);

  /// Takes over an earlier daemon's pin, and keeps its segments until follow has looked at it.
  void restore(const Listing& listing);

  /// Builds each pin that keeps nothing, or whose name has a new version. Returns whether any did.
  bool follow(const Poll& poll, const Report& report);

  std::vector<Listing> list() const;

 private:
  struct Kept {
    Opened opened{};
    std::vector<std::shared_ptr<Segment>> segments{};
    std::uint64_t result_bytes = 0;
  };

  struct Entry {
    bool is_configured = false;
    bool is_commanded = false;
    std::shared_ptr<const Kept> kept{};
    std::string trouble{};
  };

  std::shared_ptr<const Kept> build(const Opened& opened, const Pin& pin, const Monitor& monitor);
  bool follow(const Pin& pin, const Poll& poll, const Report& report);

  /// Runs `change` on the entries under the lock.
  template <typename Change>
  void update(const Change& change);

  Store& store_;
  mutable std::mutex mutex_;
  std::map<Pin, Entry> entries_;
};

}  // namespace tensord
