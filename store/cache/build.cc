#include "store/cache/build.h"

#include <deque>

#include "store/cache/gpu_writer.h"
#include "store/cache/host_writer.h"
#include "store/plan/pieces.h"

namespace tensord {
namespace {

class SegmentTarget final : public Target {
 public:
  SegmentTarget(std::weak_ptr<Segment> segment, std::shared_ptr<const Manifest> manifest,
                std::atomic<std::uint64_t>& done_bytes, Depot* depot)
      : segment_(std::move(segment)),
        manifest_(std::move(manifest)),
        done_bytes_(done_bytes),
        depot_(depot) {
    parts_ = whole_parts(manifest_->plans);
    for (std::size_t i = 0; i < parts_.size(); ++i) parts_[i].offset = manifest_->offsets[i];
  }

  // Others wait for the segment, so it must be settled whatever happens.
  ~SegmentTarget() override {
    if (const auto segment = pending(); segment && (is_ours_ || segment->claim())) {
      segment->abandon();
    }
  }

  Parts parts() const override { return parts_; }

  bool claim() override {
    const auto segment = pending();
    is_ours_ = segment && segment->claim();
    if (!is_ours_) return false;
    if (GpuMemory* gpu = segment->gpu()) {
      writer_ = std::make_unique<GpuWriter>(*gpu, segment->size());
      segment->reservation().note_written(segment->size());  // A GPU gives it all at once.
    } else {
      writer_ = std::make_unique<HostWriter>(segment->size());
    }
    return true;
  }

  void write(Parts piece, const Fill& fill) override {
    if (!pending()) return;
    const std::uint64_t bytes = end_offset(piece) - piece[0].offset;
    const Reservation for_piece(
        Expense::buffers,
        bytes_amount(scratch_bytes(piece) + (writer_->needs_buffer(bytes) ? bytes : 0)));
    writer_->write(piece, fill);
    done_bytes_ += bytes;
    if (const auto segment = pending()) segment->reservation().note_written(bytes);
  }

  void complete() override {
    if (const auto segment = pending()) segment->publish(finish(*segment));
    writer_.reset();
  }

 private:
  /// It is deposited before any worker has it, or a crash could leave that worker a copy of its
  /// own.
  Backing finish(const Segment& segment) {
    if (depot_ == nullptr) return writer_->finish(nullptr, {});
    Description description = segment.description();
    auto provenance = std::make_shared<Provenance>(*description.provenance);
    provenance->content_key = manifest_->snapshot->lasting_key();
    description.provenance = std::move(provenance);
    return writer_->finish(depot_, std::move(description));
  }

  /// Null once the segment has been given up for a caller that has gone.
  std::shared_ptr<Segment> pending() const {
    auto segment = segment_.lock();
    return segment && segment->state() == Segment::State::pending ? segment : nullptr;
  }

  const std::weak_ptr<Segment> segment_;
  const std::shared_ptr<const Manifest> manifest_;
  std::atomic<std::uint64_t>& done_bytes_;
  Depot* const depot_;
  std::vector<Part> parts_;
  bool is_ours_ = false;
  std::unique_ptr<SegmentWriter> writer_;
};

}  // namespace

void build(const Snapshot& snapshot, std::span<const std::weak_ptr<Segment>> segments,
           std::optional<std::uint32_t> run_at, const Monitor& monitor, Depot* depot) {
  std::uint64_t total = 0;
  std::atomic<std::uint64_t> done = 0;
  std::deque<SegmentTarget> unbuilt;
  std::vector<Target*> targets;
  for (const auto& weak : segments) {
    const auto segment = weak.lock();
    auto manifest = segment ? segment->manifest() : nullptr;
    if (!manifest) continue;
    total += manifest->end;
    targets.push_back(&unbuilt.emplace_back(weak, std::move(manifest), done, depot));
  }
  const Poll poll = [&] {
    monitor.poll();
    if (monitor.progress) monitor.progress(done, total);
  };
  snapshot.read({targets, poll, run_at});
}

}  // namespace tensord
