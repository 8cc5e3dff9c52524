#include "store/source/upload.h"

#include <numeric>

#include "store/base/fail.h"
#include "store/base/parallel.h"
#include "store/base/unique_id.h"
#include "store/os/holds.h"
#include "store/os/machine.h"
#include "store/plan/fill.h"
#include "store/plan/pieces.h"

namespace tensord {
namespace {

Mapping map_sealed(const Fd& file, std::span<const std::uint64_t> sizes) {
  const std::uint64_t size = std::accumulate(sizes.begin(), sizes.end(), std::uint64_t{0});
  const auto fits = [&](std::uint64_t block) { return block > 0 && block <= size; };
  if (!std::ranges::all_of(sizes, fits) || !is_sealed_and_whole(file, size)) {
    fail(ErrorCode::invalid_argument,
         "the bytes to share must fill a sealed memfd, in blocks that are not empty");
  }
  return {file.get(), 0, size, Mapping::Access::read};
}

Index index_of(std::span<const std::uint64_t> sizes, Bytes file) {
  Contents contents;
  std::uint64_t offset = 0;
  for (const std::uint64_t size : sizes) {
    contents.entries.push_back({.name = std::to_string(contents.entries.size()),
                                .dtype = DType::u8,
                                .shape = {static_cast<std::int64_t>(size)},
                                .offset = std::exchange(offset, offset + size)});
  }
  return {"upload", std::move(contents), std::span(&file, 1)};
}

}  // namespace

Upload::Upload(const Fd& file, std::span<const std::uint64_t> sizes, uid_t owner)
    : owner_(owner),
      version_(fmt::format("upload {:x}", unique_id())),
      mapping_(map_sealed(file, sizes)),
      index_(index_of(sizes, mapping_.bytes())) {}

Bytes Upload::block(std::uint32_t number) const {
  return mapping_.bytes().subspan(index_[number].offset, index_[number].shape[0]);
}

void Upload::read(const ReadRequest& request) const {
  const FileOf file_of = [this](const Entry& /*entry*/) { return mapping_.bytes(); };
  for (Target* target : request.targets) {
    if (!target->claim()) continue;
    const auto pieces =
        cut_into_pieces(target->parts(), request.ordered_piece_bytes.value_or(kHugePage));
    const std::size_t threads = request.ordered_piece_bytes ? 1 : copying_threads();
    for_each_in_parallel(pieces.size(), threads, request.poll, [&](std::size_t number) {
      const Parts piece = pieces[number];
      target->write(piece, [&](std::byte* out) {
        for (const Part& part : piece) fill(part, file_of, out + (part.offset - piece[0].offset));
      });
    });
    target->complete();
  }
}

}  // namespace tensord
