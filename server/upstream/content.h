#pragma once

#include <atomic>
#include <mutex>

#include "server/upstream/origin.h"
#include "server/upstream/receipts.h"
#include "store/base/wait.h"
#include "store/source/snapshot.h"

namespace tensord {

/// A checkpoint at another daemon. It keeps the index, and fetches elements as they are read.
///
/// It holds one copy of the files at the origin, and every call names that copy's version. If the
/// copy is lost, it moves to another only when that one gives the same digest for every byte that
/// has been fetched, and for a sample that was taken at the start. So all that it has ever read is
/// in the copy that it reads now. Thread-safe.
class UpstreamContent {
 public:
  /// `name` is what the origin was asked for. With `inherits`, it takes over the results that an
  /// earlier daemon had of this copy. It has no digests of those, and so never moves.
  UpstreamContent(std::shared_ptr<Origin> origin, std::string name, std::shared_ptr<Hold> hold,
                  bool inherits, const Poll& poll);

  static std::string key_of_copy(const std::string& version) { return "origin " + version; }

  /// Goes on with `hold` if it is the same copy, or one that passes the test above.
  bool adopt(const std::shared_ptr<Hold>& hold, const Poll& poll);

  /// Throws unless it reads that version now, and else never moves again.
  void keep_to(const std::string& version);

  /// Whether, when last asked, the origin had other weights under the name, or none.
  bool is_outdated() const { return is_outdated_; }

  /// Brings is_outdated up to date, at most once in each of the origin's timeouts.
  void refresh();

  std::uint64_t index_bytes() const { return index_memory_.amount().bytes; }
  const Index& index() const { return index_; }
  const std::string& key() const { return key_; }
  std::string lasting_key() const { return key_of_copy(current()->opened().version()); }
  const std::string& name() const { return name_; }
  void read(Parts parts, std::byte* out, const Poll& poll);
  void verify(const Poll& poll);

 private:
  std::shared_ptr<Hold> current() const;
  Index fetch_index(const Poll& poll);
  void take_sample(const Poll& poll);
  bool matches(const Receipt& receipt, const Hold& hold, const Poll& poll) const;
  void fetch(std::vector<Part>& parts, std::byte* base, const Origin::Turn& turn);
  void find_copy(const Poll& poll);
  void persist(const Poll& poll, const Origin::Attempt& attempt);

  const std::shared_ptr<Origin> origin_;
  const std::string name_;
  const std::string key_;
  Turns<std::string> turns_;  ///< At testing a copy, by its version.
  mutable std::mutex mutex_;
  std::shared_ptr<Hold> hold_;
  Receipts receipts_;
  bool may_move_;
  /// The last version that failed the test.
  std::string refused_;
  std::atomic<bool> is_outdated_ = false;
  std::atomic<Origin::Clock::time_point> asked_ = Origin::Clock::now();
  Reservation index_memory_{Expense::indexes};
  const Index index_;
};

}  // namespace tensord
