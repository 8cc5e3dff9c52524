#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace tensord {

/// Picks the few names that are fewest edits away from one that was not found.
class Suggestions {
 public:
  explicit Suggestions(std::string_view wanted);

  /// `name` must outlive this object.
  void consider(std::string_view name);

  /// The names, quoted, nearest first.
  std::string text() const;

 private:
  int distance(std::string_view name) const;

  std::size_t length_;
  /// For each byte, a bit at each position where the wanted name has it.
  std::array<std::uint64_t, 256> positions_{};
  std::vector<std::pair<int, std::string_view>> nearest_;
};

}  // namespace tensord
