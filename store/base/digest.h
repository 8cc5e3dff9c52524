#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>

namespace tensord {

/// A running XXH3 hash. It is fast, and tells accidents apart but not forgeries.
class Digest {
 public:
  Digest();
  ~Digest();

  void add(std::span<const std::byte> bytes);
  void add(std::string_view text) { add(std::as_bytes(std::span(text))); }
  void add(std::initializer_list<std::uint64_t> numbers) { add(std::as_bytes(std::span(numbers))); }

  /// 128 bits, as 32 hexadecimal digits.
  std::string text() const;

 private:
  struct State;

  std::unique_ptr<State> state_;
};

/// A hash of the size and of a few samples. Equal bytes have equal fingerprints, and so may others.
std::uint64_t fingerprint(std::span<const std::byte> bytes);

}  // namespace tensord
