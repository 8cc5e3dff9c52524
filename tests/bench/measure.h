#pragma once

#include <chrono>
#include <cstdint>
#include <cstring>
#include <span>

#include "tensord/tensor.h"

namespace tensord::test {

class Stopwatch {
 public:
  double seconds() const {
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
  }

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

/// Reads a byte of every page.
inline void touch(std::span<const std::byte> bytes) {
  const volatile std::byte* data = bytes.data();
  for (std::size_t at = 0; at < bytes.size(); at += 4096) (void)data[at];
}

inline void touch(std::span<const Tensor> tensors) {
  for (const Tensor& tensor : tensors) touch(tensor.bytes());
}

/// The sum of all the 16-bit words, which is the same in any order of the tensors.
inline std::uint64_t digest(std::span<const std::byte> bytes) {
  std::uint64_t sum = 0;
  for (std::size_t i = 0; i < bytes.size() / 2; ++i) {
    std::uint16_t word = 0;
    std::memcpy(&word, &bytes[2 * i], sizeof(word));
    sum += word;
  }
  return sum;
}

inline std::uint64_t digest(std::span<const Tensor> tensors) {
  std::uint64_t sum = 0;
  for (const Tensor& tensor : tensors) sum += digest(tensor.bytes());
  return sum;
}

}  // namespace tensord::test
