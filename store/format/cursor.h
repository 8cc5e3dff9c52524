// Two guards against damaged files, which every binary parser uses: Cursor checks that reads stay
// within the bytes, and Allowance limits how much work or memory a file can demand. A parser's
// loops all check some limit, so that is where they poll too.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <string_view>

#include "store/format/index.h"

namespace tensord {

/// Reads bytes in order, and throws rather than pass their end.
class Cursor {
 public:
  /// `what` is the subject of that error, such as "the GGUF header", and must outlive this object.
  /// `ends_file` says that the bytes run to the end of their file.
  Cursor(Bytes bytes, std::string_view what, bool ends_file = false)
      : bytes_(bytes), what_(what), ends_file_(ends_file) {}

  std::uint64_t position() const { return position_; }
  Bytes rest() const { return bytes_.subspan(position_); }

  /// Numbers are little-endian until this is called.
  void use_big_endian() { big_endian_ = true; }
  bool big_endian() const { return big_endian_; }

  Bytes take(std::uint64_t count) {
    if (count > bytes_.size() - position_) overrun();
    position_ += count;
    return bytes_.subspan(position_ - count, count);
  }

  template <typename Number>
  Number read() {
    std::array<std::byte, sizeof(Number)> raw;
    std::ranges::copy(take(raw.size()), raw.begin());
    if (big_endian_) std::ranges::reverse(raw);
    return std::bit_cast<Number>(raw);
  }

  /// As Writer::sequence has written it.
  std::string string() { return std::string(text<std::uint32_t>()); }

  /// A length of type `Length`, then that many bytes.
  template <typename Length>
  std::string_view text() {
    return as_text(take(read<Length>()));
  }

 private:
  [[noreturn]] void overrun() const;

  Bytes bytes_;
  std::string_view what_;
  bool ends_file_;
  std::uint64_t position_ = 0;
  bool big_endian_ = false;
};

/// Writes what a Cursor on this host reads back. A sequence comes after its length, in 32 bits.
class Writer {
 public:
  template <typename Plain>
  Writer& plain(const Plain& value) {
    bytes.append(reinterpret_cast<const char*>(&value), sizeof(value));
    return *this;
  }

  template <typename Sequence>
  Writer& sequence(const Sequence& items) {
    plain(static_cast<std::uint32_t>(items.size()));
    bytes += as_text(std::as_bytes(std::span(items)));
    return *this;
  }

  std::string bytes;
};

/// The end of a message about missing bytes. Only a file that is short suggests a cause.
std::string_view download_hint(bool is_short);

/// Throws "it has more than `limit` `what`, the limit" if `count` is past `limit`.
void check_limit(std::uint64_t count, std::uint64_t limit, std::string_view what);

/// A limit that is used up bit by bit.
class Allowance {
 public:
  Allowance(std::uint64_t limit, std::string_view what) : limit_(limit), what_(what) {}

  void spend(std::uint64_t amount = 1) {
    spent_ += std::min(amount, limit_ + 1);
    check_limit(spent_, limit_, what_);
  }

 private:
  std::uint64_t limit_;
  std::string_view what_;
  std::uint64_t spent_ = 0;
};

}  // namespace tensord
