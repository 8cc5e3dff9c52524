#include "store/cache/stream.h"

#include "store/base/wait.h"
#include "store/plan/pieces.h"

namespace tensord {
namespace {

/// How much of the source may stay in this process's page tables.
constexpr std::uint64_t kReleaseBytes = 16 << 20;

/// All the bytes of `plan`, if the cache has them. A file's own mapping would not do, even under
/// --direct: the file could be cut short while the chunk waits to be sent.
Chunk ready_made(const Snapshot& snapshot, Cache& cache, const Plan& plan) {
  auto placement = cache.peek(snapshot, plan);
  if (!placement) return {};
  Mapping mapping(placement->segment->file().get(), placement->offset, plan.bytes(),
                  Mapping::Access::read);
  const Bytes bytes = mapping.bytes();
  return {bytes, std::make_shared<std::pair<Placement, Mapping>>(std::move(*placement),
                                                                 std::move(mapping))};
}

}  // namespace

void stream(const std::shared_ptr<const Snapshot>& snapshot, Cache& cache, std::vector<Part> parts,
            const Poll& poll, const std::function<void(Chunk)>& emit) {
  std::uint64_t offset = 0;
  for (Part& part : parts) {
    part.offset = std::exchange(offset, offset + byte_size(part.plan->dtype, part.count));
  }
  std::vector<Part> unreleased;
  const AtExit release([&] { snapshot->release(unreleased); });

  bool reads_around = parts.size() == 1 && !parts[0].plan->cut;
  const Plan* examined = nullptr;
  Chunk whole;
  Pieces pieces(parts, kChunkBytes);
  for (std::vector<Part> piece; !(piece = pieces.next()).empty();) {
    poll();
    const Plan& plan = *piece[0].plan;
    const std::uint64_t size = end_offset(piece) - piece[0].offset;
    const bool is_one_large = piece.size() == 1 && plan.bytes() >= kChunkBytes;
    if (is_one_large && std::exchange(examined, &plan) != &plan) {
      whole = ready_made(*snapshot, cache, plan);
    }
    Chunk chunk;
    if (is_one_large && whole.owner) {
      chunk = {whole.bytes.subspan(byte_size(plan.dtype, piece[0].first), size), whole.owner};
    } else {
      std::shared_ptr<std::byte> buffer = allocate_private(size);
      if (std::exchange(reads_around, false)) snapshot->read_around(parts, poll);
      snapshot->prefetch(piece, poll);
      snapshot->read(piece, buffer.get(), poll);
      chunk = {{buffer.get(), size}, std::move(buffer)};
    }
    // The last chunk tells the caller that all were right, so it waits for the server's word.
    const bool is_last = end_offset(piece) == offset;
    is_last ? snapshot->check(parts, Ask::server) : snapshot->check(piece, Ask::cache);
    emit(std::move(chunk));
    unreleased.insert(unreleased.end(), piece.begin(), piece.end());
    if (end_offset(unreleased) - unreleased[0].offset >= kReleaseBytes) {
      snapshot->release(std::exchange(unreleased, {}));
    }
  }
}

}  // namespace tensord
