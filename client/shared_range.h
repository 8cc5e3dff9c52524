#pragma once

#include "store/base/bytes.h"

namespace tensord {

/// Tells shared_bytes(), for as long as it exists, that these addresses map a daemon's memory.
class SharedRange {
 public:
  explicit SharedRange(Bytes mapped);
  SharedRange(const SharedRange&) = delete;
  SharedRange& operator=(const SharedRange&) = delete;
  ~SharedRange();

 private:
  const std::uintptr_t begin_;
};

}  // namespace tensord
