// Walks a protobuf message where it lies. Protobuf's own parser would copy every tensor, and stops
// at 2 GB.
#pragma once

#include <functional>

#include "store/format/cursor.h"
#include "store/format/region.h"

namespace tensord::protobuf {

struct Field {
  std::uint64_t number = 0;
  /// If it is, it has `bytes`. Otherwise it has `value`.
  bool is_delimited = false;
  std::uint64_t value = 0;
  Bytes bytes{};

  std::string_view text() const { return as_text(bytes); }
};

std::uint64_t read_varint(Cursor& cursor);

/// `ends_file` is as for a Cursor.
void for_each_field(Bytes message, const std::function<void(const Field&)>& visit,
                    bool ends_file = false);

/// The `count` varints in `packed`, as numbers of `width` bytes. None is decoded until it is read.
Region varints(const Region& packed, std::uint64_t count, std::size_t width);

/// Bytes that were collected from all over `file`.
Region collected(const Region& file, std::string bytes);

}  // namespace tensord::protobuf
