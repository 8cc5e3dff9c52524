#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>

namespace tensord {

/// Owns a file descriptor.
class Fd {
 public:
  Fd() = default;
  explicit Fd(int descriptor) : descriptor_(descriptor) {}
  /// Takes a system call's result, and throws "`what`: the cause" if the call failed.
  Fd(int result, std::string_view what);
  Fd(Fd&& other) noexcept : descriptor_(other.release()) {}
  Fd& operator=(Fd other) noexcept {
    std::swap(descriptor_, other.descriptor_);
    return *this;
  }
  ~Fd();

  int get() const { return descriptor_; }
  int release() { return std::exchange(descriptor_, -1); }
  explicit operator bool() const { return descriptor_ >= 0; }

  /// A name under /proc for the very file that this is open on, whatever has become of its path.
  std::string proc_path() const;

  /// The same file, read-only, with an offset and locks of its own.
  Fd reopen() const;

  /// Another descriptor of the same open file.
  static Fd duplicate(int descriptor);
  Fd duplicate() const { return duplicate(descriptor_); }

 private:
  int descriptor_ = -1;
};

/// Writes all of `bytes` at `offset` or, without one, where the descriptor stands. Throws
/// "`what`: the cause".
void write_all(int descriptor, std::span<const std::byte> bytes, std::string_view what,
               std::optional<std::uint64_t> offset = std::nullopt);

/// Fills `out` from `offset`. Throws "`what`: the cause".
void read_all(int descriptor, std::span<std::byte> out, std::string_view what,
              std::uint64_t offset);

/// The whole of a small file.
std::string read_file(const std::string& path);

}  // namespace tensord
