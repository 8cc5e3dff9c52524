// Reads safetensors: a length of eight bytes, a JSON header that describes the tensors, and then
// their data.
#include "store/format/safetensors.h"

#include <simdjson.h>

#include <algorithm>
#include <boost/unordered/unordered_flat_map.hpp>
#include <cstring>
#include <numeric>

#include "store/base/fail.h"
#include "store/base/text.h"
#include "store/format/cursor.h"
#include "store/format/json_limits.h"
#include "store/format/region.h"

namespace tensord {
namespace {

namespace json = simdjson::ondemand;

constexpr std::uint64_t kPrefixBytes = 8;
constexpr std::uint64_t kMaxHeaderBytes = 100'000'000;  // The format's own limit.

std::uint64_t header_length(Bytes bytes) {
  std::uint64_t length = 0;
  std::memcpy(&length, bytes.data(), sizeof(length));
  return length;
}

std::optional<DType> find_dtype(std::string_view name) {
  static const auto types = [] {
    std::map<std::string, DType, std::less<>> all;
    for (int i = 0; i <= static_cast<int>(DType::c64); ++i) {
      if (const auto known = safetensors_name(DType(i))) all.emplace(*known, DType(i));
    }
    return all;
  }();
  const auto found = types.find(name);
  return found == types.end() ? std::nullopt : std::optional(found->second);
}

/// The bytes that one tensor covers in the data section.
struct Span {
  std::uint64_t begin = 0;
  std::uint64_t end = 0;
  std::string_view name;
  std::string_view dtype;
};

void read_integers(json::array array, Shape& out) {
  out.clear();
  for (auto item : array) {
    out.push_back(std::int64_t(item));
    if (out.back() < 0) throw simdjson::simdjson_error(simdjson::NUMBER_OUT_OF_RANGE);
    check_limit(out.size(), kMaxRank, "dimensions");
  }
}

class Header {
 public:
  Header(const Input& input, std::uint64_t length)
      : input_(input), data_start_(kPrefixBytes + length) {}

  Contents read() && {
    const std::string_view header = as_text(input_.bytes.first(data_start_)).substr(kPrefixBytes);
    refuse_crowded_json(
        header,
        {{kMaxTensors, "tensors"}, {kMaxMetadataKeys, "metadata keys"}, {kMaxRank, "dimensions"}});
    simdjson::padded_string text(header.size());
    if (text.data() == nullptr) throw std::bad_alloc();
    Region(input_).copy(kPrefixBytes, std::as_writable_bytes(std::span(text.data(), text.size())));
    if (const std::string_view body = trim(header); !body.ends_with('}')) {
      fail(ErrorCode::bad_checkpoint,
           "the safetensors header ends in {}, where only spaces may follow its JSON",
           quote(body.substr(body.size() - std::min<std::size_t>(body.size(), 8))));
    }
    // Each tensor is an object within the outer one.
    const auto tensors = std::min<std::size_t>(kMaxTensors, std::ranges::count(header, '{'));
    contents_.entries.reserve(tensors);
    spans_.reserve(tensors);
    places_.reserve(tensors);
    json::parser parser;  // Owns the names in spans_.
    std::string_view name;
    try {
      json::document document = parser.iterate(text);
      for (json::field field : document.get_object()) {
        name = field.unescaped_key();
        name == "__metadata__" ? read_metadata(field.value()) : read_tensor(name, field.value());
      }
      if (document.current_location().error() == simdjson::SUCCESS) {
        fail(ErrorCode::bad_checkpoint, "the safetensors header has text after its JSON");
      }
    } catch (const simdjson::simdjson_error& error) {
      fail(ErrorCode::bad_checkpoint, "the safetensors header is malformed{}: {}",
           name.empty() ? "" : " at or after " + quote(name), error.what());
    }
    settle_dtypes();
    check_tiling();
    const auto by_offset = [](const Entry& a, const Entry& b) { return a.offset < b.offset; };
    if (!std::ranges::is_sorted(contents_.entries, by_offset)) {
      std::ranges::stable_sort(contents_.entries, by_offset);
    }
    return std::move(contents_);
  }

 private:
  void read_metadata(json::value value) {
    if (value.is_null()) return;
    for (json::field field : value.get_object()) {
      const std::string key(field.unescaped_key().value());
      contents_.metadata[key] = std::string_view(field.value());
      check_limit(contents_.metadata.size(), kMaxMetadataKeys, "metadata keys");
    }
  }

  void read_tensor(std::string_view name, json::object fields) {
    std::optional<std::string_view> dtype_name;
    bool has_shape = false;
    offsets_.clear();
    for (json::field field : fields) {
      const std::string_view key = field.unescaped_key();
      if (key == "dtype") {
        dtype_name = std::string_view(field.value());
      } else if (key == "shape") {
        read_integers(field.value(), shape_);
        has_shape = true;
      } else if (key == "data_offsets") {
        read_integers(field.value(), offsets_);
      }
    }
    if (!dtype_name || !has_shape || offsets_.size() != 2 || offsets_[0] > offsets_[1]) {
      fail(ErrorCode::bad_checkpoint, "{} needs a dtype, a shape and two ascending data_offsets",
           quote(name));
    }
    // Of two entries with one name, the library knows only the last.
    const std::size_t place = places_.try_emplace(name, spans_.size()).first->second;
    if (place == spans_.size()) {
      spans_.emplace_back();
      contents_.entries.emplace_back();
    }
    spans_[place] = {std::uint64_t(offsets_[0]), std::uint64_t(offsets_[1]), name, *dtype_name};
    contents_.entries[place] = {.name = std::string(name),
                                .shape = shape_,
                                .file = input_.number,
                                .offset = input_.start + data_start_ + offsets_[0]};
  }

  /// Gives each entry its span's dtype, or moves it to the skipped.
  void settle_dtypes() {
    auto& entries = contents_.entries;
    std::size_t kept = 0;
    for (std::size_t i = 0; i < spans_.size(); ++i) {
      const Span& span = spans_[i];
      if (const std::optional<DType> dtype = find_dtype(span.dtype)) {
        check_size(span, *dtype, entries[i].shape);
        entries[i].dtype = *dtype;
        if (kept++ != i) entries[kept - 1] = std::move(entries[i]);
      } else {
        contents_.skipped.push_back({std::string(span.name), "unknown dtype " + quote(span.dtype)});
      }
    }
    entries.resize(kept);
  }

  static void check_size(const Span& span, DType dtype, const Shape& shape) {
    std::int64_t count = 0;
    try {
      count = element_count(shape);
    } catch (const Error& error) {
      fail(ErrorCode::bad_checkpoint, "{}: {}", quote(span.name), error.what());
    }
    if (byte_size(dtype, count) != span.end - span.begin) {
      fail(ErrorCode::bad_checkpoint, "{} is {} {}, which takes {} bytes, but its offsets span {}",
           quote(span.name), to_string(dtype), shape_text(shape),
           with_commas(byte_size(dtype, count)), with_commas(span.end - span.begin));
    }
  }

  void check_tiling() {
    const auto in_order = [](const Span& a, const Span& b) {
      return std::tie(a.begin, a.end) < std::tie(b.begin, b.end);
    };
    if (!std::ranges::is_sorted(spans_, in_order)) std::ranges::sort(spans_, in_order);
    const std::uint64_t size = input_.bytes.size();
    std::uint64_t end = 0;
    for (const Span& span : spans_) {
      if (span.begin != end) {
        fail(ErrorCode::bad_checkpoint, "{} {} the tensor before it", quote(span.name),
             span.begin < end ? "overlaps" : "leaves a gap after");
      }
      end = span.end;
      if (data_start_ + end > size) {
        fail(ErrorCode::bad_checkpoint,
             "{} ends at byte {} but the file has {}. Is the download incomplete?",
             quote(span.name), with_commas(data_start_ + end), with_commas(size));
      }
    }
    if (data_start_ + end != size) {
      fail(ErrorCode::bad_checkpoint, "{} bytes follow the last tensor",
           with_commas(size - data_start_ - end));
    }
  }

  const Input& input_;
  std::uint64_t data_start_;
  Contents contents_;
  std::vector<Span> spans_;
  /// Where each name is in spans_ and among the entries, while the header is parsed.
  boost::unordered_flat_map<std::string_view, std::uint32_t, std::hash<std::string_view>> places_;
  Shape shape_;
  Shape offsets_;
};

}  // namespace

std::optional<std::string> safetensors_name(DType dtype) {
  if (dtype > DType::c64 || dtype == DType::c32) return std::nullopt;
  std::string name(to_string(dtype));
  std::ranges::transform(name, name.begin(), [](char c) { return std::toupper(c); });
  return name;
}

bool is_safetensors(Bytes bytes) {
  // A real header's length fits in 32 bits. In a text file, the upper four bytes are never zero.
  return bytes.size() > kPrefixBytes && header_length(bytes) >> 32 == 0 &&
         header_length(bytes) >= 2 &&
         trim(as_text(bytes).substr(kPrefixBytes, 256)).starts_with('{');
}

Contents read_safetensors(const Input& input, Siblings& /*siblings*/) {
  const std::uint64_t length = header_length(input.bytes);
  if (length > kMaxHeaderBytes) {
    fail(ErrorCode::limit, "the safetensors header has {} bytes, and the limit is {}",
         with_commas(length), with_commas(kMaxHeaderBytes));
  }
  if (kPrefixBytes + length > input.bytes.size()) {
    fail(ErrorCode::bad_checkpoint,
         "the header ends at byte {} but the file has {}. Is the download incomplete?",
         with_commas(kPrefixBytes + length), with_commas(input.bytes.size()));
  }
  return Header(input, length).read();
}

}  // namespace tensord
