#include "store/format/gguf.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <charconv>
#include <utility>

#include "store/base/fail.h"
#include "store/base/text.h"
#include "store/format/cursor.h"
#include "store/format/foreign.h"
#include "store/format/gguf_metadata.h"
#include "store/format/trailing.h"

namespace tensord {
namespace {

constexpr std::string_view kMagic = "GGUF";
constexpr std::uint64_t kDefaultAlignment = 32;
constexpr std::uint64_t kMaxParts = 99'999;  // A part's name has five digits.

using enum DType;

/// ggml's numbers for the types. Those that are missing are retired.
constexpr auto kTypes = std::to_array<std::pair<std::uint32_t, DType>>({
    {0, f32},      {1, f16},     {2, q4_0},     {3, q4_1},   {6, q5_0},    {7, q5_1},   {8, q8_0},
    {9, q8_1},     {10, q2_k},   {11, q3_k},    {12, q4_k},  {13, q5_k},   {14, q6_k},  {15, q8_k},
    {16, iq2_xxs}, {17, iq2_xs}, {18, iq3_xxs}, {19, iq1_s}, {20, iq4_nl}, {21, iq3_s}, {22, iq2_s},
    {23, iq4_xs},  {24, i8},     {25, i16},     {26, i32},   {27, i64},    {28, f64},   {29, iq1_m},
    {30, bf16},    {34, tq1_0},  {35, tq2_0},   {39, mxfp4}, {40, nvfp4},  {41, q1_0},  {42, q2_0},
});

std::uint64_t number(const Contents& contents, const std::string& key, std::uint64_t otherwise) {
  const auto found = contents.metadata.find(key);
  if (found == contents.metadata.end()) return otherwise;
  const std::string& text = found->second;
  std::uint64_t value = 0;
  if (std::from_chars(text.data(), text.data() + text.size(), value).ec != std::errc()) {
    fail(ErrorCode::bad_checkpoint, "{} is {}, not a count", key, quote(text));
  }
  return value;
}

void read_version(Cursor& cursor) {
  auto version = cursor.read<std::uint32_t>();
  // Nothing else marks a big-endian file.
  if (version != 0 && (version & 0xffff) == 0) {
    cursor.use_big_endian();
    version = __builtin_bswap32(version);
  }
  if (version != 2 && version != 3) {
    fail(ErrorCode::unsupported,
         "it is GGUF version {}, and only 2 and 3 are served. Convert the model again.", version);
  }
}

/// One row of the tensor table. It allocates nothing.
struct Row {
  explicit Row(Cursor& cursor)
      : name(read_gguf_string(cursor)), rank(cursor.read<std::uint32_t>()) {
    check_limit(name.size(), kMaxNameBytes, "bytes in a name");
    check_limit(rank, kMaxRank, "dimensions");
    // The file has the innermost first.
    for (std::uint32_t i = rank; i-- > 0;) shape[i] = cursor.read<std::int64_t>();
    type = cursor.read<std::uint32_t>();
    offset = cursor.read<std::uint64_t>();
  }

  std::string_view name;
  std::uint32_t rank;
  std::array<std::int64_t, kMaxRank> shape;
  std::uint32_t type = 0;
  std::uint64_t offset = 0;
};

/// Adds the next row. The entry's offset counts from the start of the data.
void read_tensor(Cursor& cursor, std::uint32_t file, Contents& contents) {
  const Row row(cursor);
  Entry entry{.name = std::string(row.name),
              .shape = Shape(row.shape.begin(), row.shape.begin() + row.rank),
              .file = file,
              .offset = row.offset};
  const auto skip = [&](std::string reason) {
    contents.skipped.push_back({std::move(entry.name), std::move(reason)});
  };
  const auto* type = std::ranges::find(kTypes, row.type, [](const auto& t) { return t.first; });
  if (type == kTypes.end()) {
    return skip(fmt::format("ggml's type {} is retired or unknown", row.type));
  }
  entry.dtype = type->second;
  const std::int64_t block = info(entry.dtype).block_length;
  if ((row.rank == 0 ? 1 : entry.shape.back()) % block != 0) {
    return skip(fmt::format("its rows are not whole blocks of {}", to_string(entry.dtype)));
  }
  // These two have no field wider than a byte.
  entry.big_endian = cursor.big_endian() && entry.dtype != mxfp4 && entry.dtype != nvfp4;
  if (entry.big_endian && block > 1) {
    return skip(fmt::format(
        "writers disagree on the byte order of {} blocks in a big-endian file. Convert the file "
        "with gguf-convert-endian.",
        to_string(entry.dtype)));
  }
  contents.entries.push_back(std::move(entry));
}

Contents read_part(const Input& input) {
  if (recognise(input.bytes) == nullptr) refuse_foreign(input);
  if (!is_gguf(input.bytes)) fail(ErrorCode::bad_checkpoint, "it is not a GGUF file");
  Cursor cursor(input.bytes, "the GGUF header", /*ends_file=*/true);
  cursor.take(kMagic.size());
  read_version(cursor);
  const auto tensors = cursor.read<std::uint64_t>();
  check_limit(tensors, kMaxTensors, "tensors");
  Contents contents;
  contents.metadata = read_gguf_metadata(cursor, cursor.read<std::uint64_t>());
  // A table that is cut short or too long is refused before its entries take any memory.
  Cursor ahead = cursor;
  for (std::uint64_t i = 0; i < tensors; ++i) Row{ahead};
  contents.entries.reserve(tensors);
  for (std::uint64_t i = 0; i < tensors; ++i) read_tensor(cursor, input.number, contents);

  const std::uint64_t alignment = number(contents, "general.alignment", kDefaultAlignment);
  if (alignment == 0 || alignment >> 32 != 0 ||
      (alignment % 8 != 0 && !std::has_single_bit(alignment))) {
    fail(ErrorCode::bad_checkpoint,
         "general.alignment is {}, which is neither a power of two nor a multiple of 8", alignment);
  }
  const std::uint64_t data = (cursor.position() + alignment - 1) / alignment * alignment;
  for (Entry& entry : contents.entries) {
    if (__builtin_add_overflow(entry.offset, data, &entry.offset)) {
      fail(ErrorCode::bad_checkpoint, "{} has an offset past any file", quote(entry.name));
    }
    // The index checks a tensor against the end of its file, but knows of no archive's members.
    if (input.start != 0) Region(input).place(entry, entry.offset);
  }
  return contents;
}

/// Where a tensor is skipped, the end of the data is unknown, and the file is seen to have more.
void skip_after_data(const Region& file, Contents& contents) {
  if (contents.entries.empty() || !contents.skipped.empty()) return;
  std::uint64_t end = 0;
  try {
    for (const Entry& entry : contents.entries) {
      end = std::max(
          end, entry.offset - file.offset() + byte_size(entry.dtype, element_count(entry.shape)));
    }
  } catch (const Error&) {
    return;  // The index refuses the shape, and names its tensor.
  }
  if (end < file.size()) skip_trailing(file.from(end), contents);
}

std::string part_suffix(std::uint64_t part, std::uint64_t parts) {
  return fmt::format("-{:05}-of-{:05}", part + 1, parts);
}

Contents read_sibling(const Input& input, std::uint64_t part, std::uint64_t parts) {
  try {
    Contents contents = read_part(input);
    if (number(contents, "split.no", 0) != part || number(contents, "split.count", 1) != parts) {
      fail(ErrorCode::bad_checkpoint, "it is not part {} of {}, as its name says", part + 1, parts);
    }
    return contents;
  } catch (const Error& error) {
    fail(error.code(), "{}: {}", printable(input.name), error.what());
  }
}

}  // namespace

bool is_gguf(Bytes bytes) { return as_text(bytes).starts_with(kMagic); }

Contents read_gguf(const Input& input, Siblings& siblings) {
  Contents named = read_part(input);
  const std::uint64_t parts = number(named, "split.count", 1);
  if (parts <= 1) {
    skip_after_data(Region(input), named);
    return named;
  }
  check_limit(parts, kMaxParts, "parts");
  const std::uint64_t own = number(named, "split.no", 0);
  const std::string suffix = part_suffix(own, parts);
  const std::size_t at = input.name.rfind(suffix);
  if (own >= parts || at == std::string::npos) {
    fail(ErrorCode::bad_checkpoint,
         "it is part {} of {}. To find the others, its name must end in \"{}.gguf\".", own + 1,
         parts, suffix);
  }

  std::vector<std::string> others;
  for (std::uint64_t part = 0; part < parts; ++part) {
    if (part == own) continue;
    others.push_back(std::string(input.name).replace(at, suffix.size(), part_suffix(part, parts)));
  }
  std::vector<Contents> each(parts);
  each[own] = std::move(named);
  std::atomic<std::size_t> tensors = 0;
  siblings.open_each(others, [&](const Input& other, std::size_t i) {
    const std::size_t part = i < own ? i : i + 1;
    each[part] = read_sibling(other, part, parts);
    check_limit(tensors += each[part].entries.size(), kMaxTensors, "tensors");
  });
  Contents all;
  for (Contents& part : each) all.append(std::move(part));
  const std::uint64_t found = all.entries.size() + all.skipped.size();
  if (const auto promised = number(all, "split.tensors.count", found); promised != found) {
    fail(ErrorCode::bad_checkpoint,
         "its parts have {} tensors, not the {} that they state. Are they of one model?", found,
         promised);
  }
  return all;
}

}  // namespace tensord
