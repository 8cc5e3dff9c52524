#include "store/plan/fill_stored.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <limits>

#include "store/format/gather.h"
#include "store/tensor/convert.h"

namespace tensord {
namespace {

/// Whether the stored elements can go to convert() as they lie in the mapping.
bool is_plain(const Entry& entry, DType dtype) {
  return !entry.unpacker && !entry.big_endian && !entry.negate && !entry.conjugate &&
         (!entry.affine || dtype == entry.dtype);
}

void for_each_box(const Part& part, const std::function<void(const Box&)>& visit) {
  const Plan& plan = *part.plan;
  if (plan.cut) return plan.cut->selection.for_each_box(part.first, part.count, visit);
  Selection(plan.entry->shape, Slice{}).for_each_box(part.first, part.count, visit);
}

/// Converts the elements start, start + stride, ... of `in`. They may lie anywhere in blocks.
void convert_run(DType from, const std::byte* in, std::int64_t start, Layout::Loop run, DType to,
                 std::byte* out) {
  const std::int64_t block = info(from).block_length;
  alignas(64) std::array<std::byte, 256 * sizeof(float)> decoded;
  while (run.count > 0) {
    const std::int64_t within = start % block;
    const std::byte* stored = in + byte_size(from, start - within);
    std::int64_t taken = run.count - run.count % block;
    if (run.stride == 1 && within == 0 && taken > 0) {
      convert(from, stored, to, out, taken);
    } else {
      convert(from, stored, to, decoded.data(), block);
      taken = std::min(run.count, (block - within - 1) / run.stride + 1);
      const std::size_t width = info(to).block_bytes;
      for (std::int64_t i = 0; i < taken; ++i) {
        std::memcpy(out + i * width, &decoded[(within + i * run.stride) * width], width);
      }
    }
    start += taken * run.stride;
    run.count -= taken;
    out += byte_size(to, taken);
  }
}

template <typename Word, typename Swap>
void swap_words(std::span<std::byte> data, Swap swap) {
  for (std::size_t at = 0; at < data.size(); at += sizeof(Word)) {
    Word word;
    std::memcpy(&word, &data[at], sizeof(word));
    word = swap(word);
    std::memcpy(&data[at], &word, sizeof(word));
  }
}

/// Applies the entry's byte order and sign flags to its elements.
void normalise(const Entry& entry, std::span<std::byte> data) {
  const DTypeInfo& type = info(entry.dtype);
  const bool is_complex = type.kind == DTypeKind::complex;
  const std::size_t width = is_complex ? type.block_bytes / 2 : type.block_bytes;
  if (entry.big_endian) {
    if (width == 2) swap_words<std::uint16_t>(data, [](auto w) { return __builtin_bswap16(w); });
    if (width == 4) swap_words<std::uint32_t>(data, [](auto w) { return __builtin_bswap32(w); });
    if (width == 8) swap_words<std::uint64_t>(data, [](auto w) { return __builtin_bswap64(w); });
  }
  if (!entry.negate && !entry.conjugate) return;
  for (std::size_t i = 0; i < data.size() / width; ++i) {
    if (entry.negate == (entry.conjugate && is_complex && i % 2 == 1)) continue;
    if (type.kind == DTypeKind::integer) {
      std::uint64_t value = 0;
      std::memcpy(&value, &data[i * width], width);
      value = -value;
      std::memcpy(&data[i * width], &value, width);
    } else {
      data[(i + 1) * width - 1] ^= std::byte{0x80};
    }
  }
}

std::int64_t quantised_value(DType dtype, const std::byte* in, std::int64_t i) {
  if (dtype == DType::quint8) return std::to_integer<std::uint8_t>(in[i]);
  if (dtype == DType::qint8) return std::to_integer<std::int8_t>(in[i]);
  std::int32_t value = 0;
  std::memcpy(&value, in + i * sizeof(value), sizeof(value));
  return value;
}

void dequantise(const Entry& entry, const Box& box, const std::byte* in, DType to, std::byte* out) {
  const Affine& affine = *entry.affine;
  std::vector<float> values(element_count(box));
  const Run channels = affine.axis ? box[*affine.axis] : Run{0, 1, 1};
  const std::int64_t inner =
      element_count(affine.axis ? Box(box.begin() + *affine.axis + 1, box.end()) : box);
  for (std::int64_t row = 0; row * inner < std::ssize(values); ++row) {
    const std::int64_t channel = channels.start + row % channels.count * channels.step;
    const double zero = affine.zero_points[channel];
    for (std::int64_t i = row * inner; i < (row + 1) * inner; ++i) {
      const auto stored = static_cast<double>(quantised_value(entry.dtype, in, i));
      values[i] = static_cast<float>(stored - zero) * affine.scales[channel];
    }
  }
  convert(DType::f32, std::as_bytes(std::span(values)).data(), to, out, std::ssize(values));
}

/// Where the part starts among the stored elements, if it is one run of them.
std::optional<std::int64_t> run_start(const Part& part) {
  const auto start = part.plan->flat_start();
  if (!start || !part.plan->entry->strides.empty()) return std::nullopt;
  return *start + part.first;
}

}  // namespace

void fill_stored(const Entry& entry, const Box& box, DType dtype, Bytes file, std::byte* out) {
  const DTypeInfo& type = info(entry.dtype);
  const Layout layout(entry, box);
  const Layout::Loop row = layout.loops.back();
  if (type.block_length > 1 || (is_plain(entry, dtype) && row.stride == 1)) {
    return layout.for_each_offset(1, [&](std::int64_t start) {
      convert_run(entry.dtype, file.data() + entry.offset, start, row, dtype, out);
      out += byte_size(dtype, row.count);
    });
  }

  const std::int64_t count = element_count(box);
  const std::uint64_t bytes = byte_size(entry.dtype, count);
  const bool is_cast = dtype != entry.dtype;
  const auto scratch = std::make_unique_for_overwrite<std::byte[]>(is_cast ? bytes : 0);
  std::byte* stored = is_cast ? scratch.get() : out;
  if (entry.unpacker) {
    entry.unpacker->read(entry, box, stored);
  } else {
    gather(layout, type.block_bytes, &file[entry.offset + layout.start * type.block_bytes], stored);
  }
  normalise(entry, {stored, bytes});
  if (!is_cast) return;
  entry.affine ? dequantise(entry, box, stored, dtype, out)
               : convert(entry.dtype, stored, dtype, out, count);
}

void fill_stored(const Part& part, Bytes file, std::byte* out) {
  const Plan& plan = *part.plan;
  if (const auto start = run_start(part); start && is_plain(*plan.entry, plan.dtype)) {
    return convert_run(plan.entry->dtype, file.data() + plan.entry->offset, *start, {part.count, 1},
                       plan.dtype, out);
  }
  for_each_box(part, [&](const Box& box) {
    fill_stored(*plan.entry, box, plan.dtype, file, out);
    out += byte_size(plan.dtype, element_count(box));
  });
}

Extent source_extent(const Part& part) {
  const Entry& entry = *part.plan->entry;
  if (entry.unpacker || part.count == 0) return {};
  std::int64_t begin = std::numeric_limits<std::int64_t>::max();
  std::int64_t end = 0;
  if (const auto start = run_start(part)) {
    begin = *start;
    end = begin + part.count;
  } else {
    for_each_box(part, [&](const Box& box) {
      const Layout layout(entry, box);
      begin = std::min(begin, layout.start);
      end = std::max(end, layout.end());
    });
  }
  return {entry.offset + byte_size(entry.dtype, begin),
          entry.offset + byte_size(entry.dtype, end + info(entry.dtype).block_length - 1)};
}

}  // namespace tensord
