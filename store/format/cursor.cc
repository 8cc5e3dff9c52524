#include "store/format/cursor.h"

#include "store/base/fail.h"
#include "store/base/text.h"

namespace tensord {

void Cursor::overrun() const {
  fail(ErrorCode::bad_checkpoint, "{} is cut short after {} bytes{}", what_,
       with_commas(bytes_.size()), download_hint(ends_file_));
}

std::string_view download_hint(bool is_short) {
  return is_short ? ". Is the download incomplete?" : "";
}

void check_limit(std::uint64_t count, std::uint64_t limit, std::string_view what) {
  poll_sometimes();
  if (count > limit) {
    fail(ErrorCode::limit, "it has more than {} {}, the limit", with_commas(limit), what);
  }
}

}  // namespace tensord
