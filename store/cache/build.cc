#include "store/cache/build.h"

#include <deque>

#include "store/cache/segment_writer.h"
#include "store/plan/pieces.h"

namespace tensord {
namespace {

class SegmentTarget final : public Target {
 public:
  SegmentTarget(Segment& segment, std::shared_ptr<const Manifest> manifest,
                std::atomic<std::uint64_t>& done_bytes)
      : segment_(segment), manifest_(std::move(manifest)), done_bytes_(done_bytes) {
    parts_ = whole_parts(manifest_->plans);
    for (std::size_t i = 0; i < parts_.size(); ++i) parts_[i].offset = manifest_->offsets[i];
  }

  // Others wait for the segment, so it must be settled whatever happens.
  ~SegmentTarget() override {
    if ((is_ours_ || segment_.claim()) && segment_.state() == Segment::State::pending) {
      segment_.abandon();
    }
  }

  Parts parts() const override { return parts_; }

  bool claim() override {
    is_ours_ = segment_.claim();
    if (is_ours_) writer_.emplace(segment_.size());
    return is_ours_;
  }

  void write(Parts piece, const Fill& fill) override {
    writer_->write(piece, fill);
    done_bytes_ += end_offset(piece) - piece[0].offset;
  }

  void complete() override { segment_.publish(writer_->finish(), writer_->huge_bytes()); }

 private:
  Segment& segment_;
  const std::shared_ptr<const Manifest> manifest_;
  std::atomic<std::uint64_t>& done_bytes_;
  std::vector<Part> parts_;
  bool is_ours_ = false;
  std::optional<SegmentWriter> writer_;
};

}  // namespace

void build(const Snapshot& snapshot, std::span<const std::shared_ptr<Segment>> segments,
           std::optional<std::uint32_t> run_at, const Monitor& monitor) {
  std::uint64_t total = 0;
  std::atomic<std::uint64_t> done = 0;
  std::deque<SegmentTarget> unbuilt;
  std::vector<Target*> targets;
  for (const auto& segment : segments) {
    auto manifest = segment->manifest();
    if (!manifest) continue;
    total += manifest->end;
    targets.push_back(&unbuilt.emplace_back(*segment, std::move(manifest), done));
  }
  const Poll poll = [&] {
    monitor.poll();
    if (monitor.progress) monitor.progress(done, total);
  };
  snapshot.read({targets, poll, run_at});
}

}  // namespace tensord
