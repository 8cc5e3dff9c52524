#pragma once

#include <cstddef>
#include <span>

namespace tensord {

/// Makes a mapped file safe to read when it is truncated or its disk fails.
///
/// The kernel reports both with SIGBUS. The handler then replaces the whole mapping with zeros and
/// lets the reader go on, so whoever has read from it must ask faulted() before using the result.
class FaultGuard {
 public:
  explicit FaultGuard(std::span<const std::byte> mapping);
  FaultGuard(const FaultGuard&) = delete;
  FaultGuard& operator=(const FaultGuard&) = delete;
  ~FaultGuard();

  bool faulted() const;

 private:
  std::size_t slot_ = 0;
};

}  // namespace tensord
