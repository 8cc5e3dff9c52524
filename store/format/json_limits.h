#pragma once

#include <cstdint>
#include <initializer_list>
#include <string_view>

namespace tensord {

struct JsonWidth {
  std::uint64_t limit;
  /// What the items at this depth are, such as "tensors".
  std::string_view what;
};

/// Refuses a long JSON text before a parser allocates several times its length for it.
/// `widths` bound the items in any one object or array, by depth from the outermost. A short text
/// passes unread, so the parser must enforce its limits too.
void refuse_crowded_json(std::string_view text, std::initializer_list<JsonWidth> widths);

}  // namespace tensord
