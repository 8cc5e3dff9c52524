// What one daemon leaves to the next through the depot: its segments, the holds on its versions,
// and the names that administrators have given it.
#pragma once

#include "service/pins.h"

namespace tensord {

/// Thread-safe, but for adopt and confirm.
class Inheritance {
 public:
  Inheritance(Store& store, Pins& pins) : store_(store), pins_(pins) {}

  /// Takes over what an earlier daemon deposited, before any call is answered. It touches no
  /// checkpoint's files. Returns how many of `files` it dropped, as damaged or unknown.
  std::size_t adopt(std::vector<Deposited> files);

  /// Opens again the versions that were adopted, and retires the results of those that are gone.
  /// It can wait on a mount for long, and calls need not wait for it.
  void confirm(const Poll& poll);

  /// Deposits the aliases, loads and pins as they are now.
  void record_names();

 private:
  void restore_names(const Label& label);

  Store& store_;
  Pins& pins_;
  std::vector<std::pair<Deposited, Label>> unconfirmed_holds_;

  std::mutex mutex_;
  std::set<std::string> unconfirmed_loads_;
  std::uint64_t serial_ = 0;
  Deposited names_;
};

}  // namespace tensord
