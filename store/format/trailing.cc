#include "store/format/trailing.h"

#include <fmt/format.h>

#include "store/base/text.h"

namespace tensord {

void skip_trailing(const Region& rest, Contents& contents) {
  using namespace std::string_view_literals;
  constexpr std::uint64_t kMaxPaddingBytes = 1 << 20;
  if (rest.size() <= kMaxPaddingBytes &&
      rest.text(0, rest.size()).find_first_not_of("\0 \r\n"sv) == std::string::npos) {
    return;
  }
  contents.skipped.push_back(
      {"<trailing data>",
       fmt::format("{} bytes follow the first object in the file. If they are further objects, "
                   "save each to a file of its own.",
                   with_commas(rest.size()))});
}

}  // namespace tensord
