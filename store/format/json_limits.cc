#include "store/format/json_limits.h"

#include <array>

#include "store/format/cursor.h"

namespace tensord {

void refuse_crowded_json(std::string_view text, std::initializer_list<JsonWidth> widths) {
  constexpr std::size_t kShortBytes = 16 << 20;
  constexpr std::size_t kMaxDepth = 64;
  constexpr std::size_t kMaxKeyBytes = 8 * kMaxNameBytes;  // With room for escapes.
  if (text.size() <= kShortBytes) return;

  Allowance values(16'000'000, "JSON values");
  std::array<std::uint64_t, kMaxDepth + 1> items{};
  std::size_t depth = 0;
  std::size_t string_start = 0;
  for (std::size_t at = 0; at < text.size(); ++at) {
    switch (text[at]) {
      case '"':
        string_start = at;
        for (++at; at < text.size() && text[at] != '"'; ++at) at += text[at] == '\\';
        break;
      case ':': check_limit(at - string_start, kMaxKeyBytes, "bytes in a name"); break;
      case '{':
      case '[':
        values.spend();
        check_limit(++depth, kMaxDepth, "levels of nested JSON");
        items[depth] = 0;  // One may be of another sort, as "__metadata__" is among the tensors.
        break;
      case '}':
      case ']': depth -= depth > 0; break;
      case ',':
        values.spend();
        if (depth > 0 && depth <= widths.size()) {
          const JsonWidth& width = widths.begin()[depth - 1];
          check_limit(++items[depth], width.limit, width.what);
        }
        break;
      default: break;
    }
  }
}

}  // namespace tensord
