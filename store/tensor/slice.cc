#include "tensord/slice.h"

#include <charconv>

#include "store/base/fail.h"
#include "store/base/text.h"

namespace tensord {
namespace {

[[noreturn]] void refuse(std::string_view item) {
  fail(ErrorCode::invalid_argument,
       "{} is no index. A slice is integers, ranges and \"...\" between commas, as in \"0:4,::2\".",
       quote(item));
}

/// Cuts the text before the next `separator`, and the separator, from `text`.
std::string_view cut(std::string_view& text, char separator) {
  const std::string_view head = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(head.size() + 1, text.size()));
  return trim(head);
}

std::optional<std::int64_t> parse_bound(std::string_view digits, std::string_view item) {
  if (digits.empty()) return std::nullopt;
  std::int64_t value = 0;
  const auto [end, error] = std::from_chars(digits.begin(), digits.end(), value);
  if (error != std::errc() || end != digits.end()) refuse(item);
  return value;
}

Slice::value_type parse_item(std::string_view item) {
  if (item.empty()) refuse(item);
  if (item == "...") return Ellipsis{};
  if (item.find(':') == std::string_view::npos) return *parse_bound(item, item);
  std::string_view rest = item;
  Range range;
  range.start = parse_bound(cut(rest, ':'), item);
  range.stop = parse_bound(cut(rest, ':'), item);
  range.step = parse_bound(trim(rest), item).value_or(1);
  return range;
}

std::string bound_text(std::optional<std::int64_t> bound) {
  return bound ? std::to_string(*bound) : "";
}

}  // namespace

Slice parse_slice(std::string_view text) {
  text = trim(text);
  if (text.starts_with('[') && text.ends_with(']')) text = trim(text.substr(1, text.size() - 2));
  Slice slice;
  while (!text.empty()) slice.push_back(parse_item(cut(text, ',')));
  return slice;
}

std::string to_string(const Slice& slice) {
  std::string text;
  for (const auto& item : slice) {
    if (!text.empty()) text += ',';
    if (const auto* index = std::get_if<std::int64_t>(&item)) {
      text += std::to_string(*index);
    } else if (const auto* range = std::get_if<Range>(&item)) {
      text += bound_text(range->start) + ':' + bound_text(range->stop);
      if (range->step != 1) text += ':' + std::to_string(range->step);
    } else {
      text += "...";
    }
  }
  return text;
}

}  // namespace tensord
