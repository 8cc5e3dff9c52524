#include "server/upstream/snapshot.h"

#include <list>

#include "store/base/parallel.h"
#include "store/plan/pieces.h"

namespace tensord {
namespace {

/// Large pieces, several at a time, hide the round trips.
constexpr std::uint64_t kPieceBytes = 16 << 20;
constexpr std::size_t kMaxFetches = 4;

/// Hands out the pieces of a request's targets, and completes each target after its last.
class Schedule {
 public:
  struct Open {
    Target& target;
    Pieces uncut;
    std::size_t unwritten = 0;
  };

  struct Taken {
    Open& open;
    std::vector<Part> parts;
  };

  explicit Schedule(const ReadRequest& request)
      : waiting_(request.targets),
        piece_bytes_(request.ordered_piece_bytes.value_or(kPieceBytes)) {}

  std::optional<Taken> take() {
    const std::lock_guard lock(mutex_);
    for (; open_.empty() || open_.back().uncut.is_done(); waiting_ = waiting_.subspan(1)) {
      if (waiting_.empty()) return std::nullopt;
      Target& target = *waiting_[0];
      if (target.claim()) open_.push_back({target, {target.parts(), piece_bytes_}});
    }
    ++open_.back().unwritten;
    return Taken{open_.back(), open_.back().uncut.next()};
  }

  void note_written(Open& open) {
    std::unique_lock lock(mutex_);
    if (--open.unwritten > 0 || !open.uncut.is_done()) return;
    lock.unlock();
    open.target.complete();
  }

 private:
  std::mutex mutex_;
  std::span<Target* const> waiting_;
  const std::uint64_t piece_bytes_;
  std::list<Open> open_;
};

}  // namespace

// The origin checks each stream against its files before it ends it, so no check is needed here.
void UpstreamSnapshot::read(const ReadRequest& request) const {
  std::uint64_t bytes = 0;
  for (const Target* target : request.targets) bytes += end_offset(target->parts());
  const std::size_t fetches =
      request.ordered_piece_bytes ? 1 : std::min<std::size_t>(1 + bytes / kPieceBytes, kMaxFetches);
  Schedule schedule(request);
  in_parallel(fetches, request.poll, [&](const Poll& poll) {
    while (const auto piece = schedule.take()) {
      poll();
      piece->open.target.write(piece->parts,
                               [&](std::byte* out) { content_->read(piece->parts, out, poll); });
      schedule.note_written(piece->open);
    }
  });
}

}  // namespace tensord
