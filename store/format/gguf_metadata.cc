#include "store/format/gguf_metadata.h"

#include <fmt/format.h>

#include <array>
#include <cmath>
#include <iterator>

#include "store/base/fail.h"
#include "store/base/text.h"

namespace tensord {
namespace {

constexpr std::uint64_t kMaxHeaderBytes = 64 << 20;
constexpr std::uint64_t kMaxTextBytes = 16 << 20;
constexpr int kMaxDepth = 8;

enum class Type : std::uint32_t {
  // clang-format off
  u8, i8, u16, i16, u32, i32, f32, boolean, string, array, u64, i64, f64,
  // clang-format on
};

/// The fewest bytes that a value of each type takes.
constexpr std::array<std::uint64_t, 13> kLeastBytes = {1, 1, 2, 2, 4, 4, 4, 1, 8, 12, 8, 8, 8};

Type read_type(Cursor& cursor) {
  const auto type = cursor.read<std::uint32_t>();
  if (type >= kLeastBytes.size()) {
    fail(ErrorCode::bad_checkpoint, "the GGUF metadata has the unknown value type {}", type);
  }
  return Type(type);
}

/// Throws if `count` items would make the header too long, before any of them is read.
void expect_items(const Cursor& cursor, std::uint64_t count, std::uint64_t bytes_each) {
  check_limit(cursor.position() + std::min(count, kMaxHeaderBytes + 1) * bytes_each,
              kMaxHeaderBytes, "bytes of GGUF header");
}

/// Passes over one value, and writes it as JSON for as long as there is room.
class JsonValue {
 public:
  JsonValue(Cursor& cursor, Type type, std::uint64_t room) : cursor_(cursor), room_(room) {
    value(type, 0);
  }

  std::string text() && {
    return is_full() && items_ > 0 ? fmt::format("<{} items>", items_) : std::move(text_);
  }

 private:
  bool is_full() const { return text_.size() > room_; }

  template <typename Number>
  void number() {
    const auto value = cursor_.read<Number>();
    if (std::isfinite(value)) {
      fmt::format_to(std::back_inserter(text_), "{}", value);
    } else {
      text_ += "null";
    }
  }

  void string() {
    const std::string_view raw = read_gguf_string(cursor_);
    if (raw.size() > room_) room_ = 0;
    if (is_full()) return;
    text_ += '"';
    for (const char c : as_utf8(raw)) {
      if (static_cast<unsigned char>(c) < 0x20) {
        text_ += fmt::format("\\u{:04x}", int{c});
      } else {
        if (c == '"' || c == '\\') text_ += '\\';
        text_ += c;
      }
      if (is_full()) return;
    }
    text_ += '"';
  }

  void array(int depth) {
    check_limit(depth + 1, kMaxDepth, "levels of nested arrays");
    const Type type = read_type(cursor_);
    const auto count = cursor_.read<std::uint64_t>();
    const std::uint64_t bytes_each = kLeastBytes[static_cast<std::size_t>(type)];
    expect_items(cursor_, count, bytes_each);
    if (depth == 0) items_ = count;
    if (2 * count > room_) room_ = 0;
    if (!is_full()) text_ += '[';
    for (std::uint64_t i = 0; i < count; ++i) {
      if (is_full() && type != Type::string && type != Type::array) {
        cursor_.take((count - i) * bytes_each);
        break;
      }
      if (i > 0 && !is_full()) text_ += ',';
      value(type, depth + 1);
    }
    if (!is_full()) text_ += ']';
  }

  void value(Type type, int depth) {
    switch (type) {
      case Type::u8: return number<std::uint8_t>();
      case Type::i8: return number<std::int8_t>();
      case Type::u16: return number<std::uint16_t>();
      case Type::i16: return number<std::int16_t>();
      case Type::u32: return number<std::uint32_t>();
      case Type::i32: return number<std::int32_t>();
      case Type::u64: return number<std::uint64_t>();
      case Type::i64: return number<std::int64_t>();
      case Type::f32: return number<float>();
      case Type::f64: return number<double>();
      case Type::string: return string();
      case Type::array: return array(depth);
      case Type::boolean: text_ += cursor_.read<std::uint8_t>() != 0 ? "true" : "false";
    }
  }

  Cursor& cursor_;
  std::uint64_t room_;
  std::uint64_t items_ = 0;
  std::string text_;
};

}  // namespace

std::string_view read_gguf_string(Cursor& cursor) {
  const auto length = cursor.read<std::uint64_t>();
  expect_items(cursor, length, 1);
  return as_text(cursor.take(length));
}

std::map<std::string, std::string> read_gguf_metadata(Cursor& cursor, std::uint64_t count) {
  check_limit(count, kMaxMetadataKeys, "metadata keys");
  std::map<std::string, std::string> metadata;
  std::uint64_t room = kMaxTextBytes;
  for (std::uint64_t i = 0; i < count; ++i) {
    const std::string_view key = read_gguf_string(cursor);
    const Type type = read_type(cursor);
    std::string& text = metadata[std::string(key)];
    const std::uint64_t start = cursor.position();
    text = type == Type::string ? std::string(read_gguf_string(cursor))
                                : JsonValue(cursor, type, room).text();
    // An array that was too long to show still took time to pass over, so charge its length in the
    // file.
    room -= std::min(room, text.starts_with('<') ? cursor.position() - start : text.size());
  }
  return metadata;
}

}  // namespace tensord
