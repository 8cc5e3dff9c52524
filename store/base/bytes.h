#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

namespace tensord {

using Bytes = std::span<const std::byte>;

inline std::string_view as_text(Bytes bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

constexpr std::uint64_t round_down(std::uint64_t value, std::uint64_t step) {
  return value - value % step;
}

constexpr std::uint64_t round_up(std::uint64_t value, std::uint64_t step) {
  return round_down(value + step - 1, step);
}

}  // namespace tensord
