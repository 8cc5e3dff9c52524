#include "store/base/suggest.h"

#include <algorithm>
#include <bit>

#include "store/base/text.h"

namespace tensord {
namespace {

constexpr std::size_t kShown = 3;

/// Names are compared by their last 64 bytes, which fit the bits of one word.
std::string tail(std::string_view name) {
  return lower_case(name.substr(name.size() - std::min<std::size_t>(name.size(), 64)));
}

}  // namespace

Suggestions::Suggestions(std::string_view wanted) : length_(tail(wanted).size()) {
  int at = 0;
  for (const unsigned char c : tail(wanted)) positions_[c] |= std::uint64_t{1} << at++;
}

// Insertions and deletions, from the longest common subsequence. The bit-parallel form takes one
// step a byte, so a wrong name in a checkpoint of a million tensors is still a quick error.
int Suggestions::distance(std::string_view name) const {
  const std::string text = tail(name);
  std::uint64_t unmatched = ~std::uint64_t{0};
  for (const unsigned char c : text) {
    const std::uint64_t matches = unmatched & positions_[c];
    unmatched = (unmatched + matches) | (unmatched - matches);
  }
  const int common = std::popcount(~unmatched);
  // A name that lacks a prefix is the usual mistake, so what the user left out costs less.
  return 3 * (static_cast<int>(length_) - common) + static_cast<int>(text.size()) - common;
}

void Suggestions::consider(std::string_view name) {
  const std::pair candidate{distance(name), name};
  if (nearest_.size() == kShown && candidate >= nearest_.back()) return;
  nearest_.insert(std::ranges::upper_bound(nearest_, candidate), candidate);
  nearest_.resize(std::min(nearest_.size(), kShown));
}

std::string Suggestions::text() const {
  std::string text;
  for (const auto& [distance, name] : nearest_) text += (text.empty() ? "" : ", ") + quote(name);
  return text;
}

}  // namespace tensord
