#include "store/format/pytorch/assembly.h"

#include <algorithm>

#include "store/base/fail.h"
#include "store/base/text.h"
#include "store/format/cursor.h"

namespace tensord {
namespace {

/// A mesh of ranks cuts a tensor once for each of its own dimensions.
constexpr int kMaxCuts = 8;

using Chunks = std::span<Chunk>;

std::int64_t end_of(const Chunk& chunk, std::size_t dim) {
  return chunk.origin[dim] + chunk.entry.shape[dim];
}

[[noreturn]] void refuse_tiling() {
  fail(ErrorCode::bad_checkpoint, "its ranks' pieces overlap, or leave a part of it out");
}

/// Groups the chunks between the places along `dim` that none of them crosses.
std::vector<Chunks> cut_along(Chunks chunks, std::size_t dim) {
  std::ranges::sort(chunks, {}, [&](const Chunk& chunk) { return chunk.origin[dim]; });
  std::vector<Chunks> groups;
  std::size_t first = 0;
  std::int64_t reach = 0;
  for (std::size_t i = 0; i < chunks.size(); ++i) {
    reach = std::max(reach, end_of(chunks[i], dim));
    if (i + 1 < chunks.size() && chunks[i + 1].origin[dim] < reach) continue;
    groups.push_back(chunks.subspan(first, i + 1 - first));
    first = i + 1;
  }
  return groups;
}

/// The chunks must fill the box of `shape` at `origin`.
Entry join(Chunks chunks, Shape origin, const Shape& shape, int cuts) {
  if (chunks.size() == 1) {
    if (chunks[0].origin != origin || chunks[0].entry.shape != shape) refuse_tiling();
    return std::move(chunks[0].entry);
  }
  for (std::size_t dim = 0; dim < shape.size(); ++dim) {
    const std::vector<Chunks> groups = cut_along(chunks, dim);
    if (groups.size() < 2) continue;
    if (cuts == kMaxCuts) fail(ErrorCode::unsupported, "it is cut more than {} times over", cuts);
    Assembly assembly{dim, {}};
    const std::int64_t end = origin[dim] + shape[dim];
    Shape part = shape;
    for (std::size_t i = 0; i < groups.size(); ++i, origin[dim] += part[dim]) {
      part[dim] = (i + 1 < groups.size() ? groups[i + 1][0].origin[dim] : end) - origin[dim];
      assembly.chunks.push_back(join(groups[i], origin, part, cuts + 1));
    }
    const Entry& first = assembly.chunks[0];
    Entry whole{.dtype = first.dtype, .shape = shape, .file = first.file, .offset = first.offset};
    whole.assembly = std::make_shared<const Assembly>(std::move(assembly));
    return whole;
  }
  refuse_tiling();
}

}  // namespace

Entry assemble(const Shape& shape, std::vector<Chunk> chunks) {
  if (chunks.empty()) fail(ErrorCode::bad_checkpoint, "no rank has saved a piece of it");
  const DType dtype = chunks[0].entry.dtype;
  if (element_count(shape) == 0) return {.dtype = dtype, .shape = shape};
  // The last ranks may have had nothing left to take.
  std::erase_if(chunks, [](const Chunk& chunk) { return element_count(chunk.entry.shape) == 0; });
  check_limit(chunks.size(), kMaxInputs, "pieces of one tensor");
  for (Chunk& chunk : chunks) {
    element_count(chunk.origin);  // It throws if a number is negative or huge.
    if (chunk.entry.dtype != dtype || chunk.entry.shape.size() != shape.size() ||
        chunk.origin.size() != shape.size()) {
      fail(ErrorCode::bad_checkpoint, "its ranks' pieces differ in dtype or in dimensions");
    }
    if (chunks.size() > 1 && (info(dtype).block_length > 1 || chunk.entry.affine)) {
      fail(ErrorCode::unsupported, "it is {}, and in several pieces", to_string(dtype));
    }
    drop_plain_strides(chunk.entry);
  }
  return join(chunks, Shape(shape.size()), shape, 0);
}

}  // namespace tensord
