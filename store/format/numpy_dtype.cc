#include "store/format/numpy_dtype.h"

#include <algorithm>
#include <array>

#include "store/base/fail.h"
#include "store/base/text.h"

namespace tensord {
namespace {

using enum DType;

constexpr auto kCodes = std::to_array<std::pair<std::string_view, DType>>({
    // clang-format off
    {"b1", boolean}, {"?", boolean},
    {"u1", u8}, {"u2", u16}, {"u4", u32}, {"u8", u64},
    {"i1", i8}, {"i2", i16}, {"i4", i32}, {"i8", i64},
    {"f2", f16}, {"f4", f32}, {"f8", f64}, {"c8", c64}, {"c16", c128},
    // clang-format on
});

std::string_view describe(std::string_view code) {
  if (code == "V2") return "raw bytes. NumPy saves bfloat16 so, and loses the type";
  switch (code.empty() ? '\0' : code[0]) {
    case 'S':
    case 'U': return "strings";
    case 'O': return "Python objects";
    case 'M':
    case 'm': return "dates or durations";
    case 'V': return "records or raw bytes";
    default: return "no dtype that is served";
  }
}

}  // namespace

Entry numpy_entry(std::string_view descriptor, Shape shape, bool fortran_order) {
  const std::string_view code = descriptor.substr(descriptor.find_first_of("<>|=") == 0 ? 1 : 0);
  const auto* found = std::ranges::find(kCodes, code, [](const auto& row) { return row.first; });
  if (found == kCodes.end()) {
    fail(ErrorCode::unsupported, "NumPy's {} is {}", quote(descriptor), describe(code));
  }
  Entry entry{.dtype = found->second, .shape = std::move(shape)};
  entry.big_endian = descriptor.starts_with('>');
  if (element_count(entry.shape) > 0 && fortran_order) {
    std::int64_t stride = 1;
    for (const std::int64_t size : entry.shape) {
      entry.strides.push_back(stride);
      stride *= size;
    }
  }
  return entry;
}

}  // namespace tensord
