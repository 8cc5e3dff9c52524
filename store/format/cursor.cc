#include "store/format/cursor.h"

#include "store/tensor/fail.h"
#include "store/tensor/text.h"

namespace tensord {

void Cursor::overrun() const {
  fail(ErrorCode::bad_checkpoint, "{} is cut short after {} bytes. Is the download incomplete?",
       what_, with_commas(bytes_.size()));
}

void check_limit(std::uint64_t count, std::uint64_t limit, std::string_view what) {
  if (count > limit) {
    fail(ErrorCode::limit, "it has more than {} {}, the limit", with_commas(limit), what);
  }
}

}  // namespace tensord
