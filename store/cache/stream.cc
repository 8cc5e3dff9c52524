#include "store/cache/stream.h"

#include "store/plan/pieces.h"

namespace tensord {
namespace {

struct Buffer {
  Buffer(std::uint64_t size, std::uint64_t scratch)
      : reservation(Expense::buffers, bytes_amount(size + scratch)), data(allocate_private(size)) {}

  Reservation reservation;
  std::shared_ptr<std::byte> data;
};

/// Sends each piece as it is written, but for the last. That one tells the caller that all were
/// right, so it waits until they are known to be.
class StreamTarget final : public Target {
 public:
  StreamTarget(Parts parts, const Emit& emit) : parts_(parts), emit_(emit) {}

  Parts parts() const override { return parts_; }
  bool claim() override { return true; }

  void write(Parts piece, const Fill& fill) override {
    const std::uint64_t size = end_offset(piece) - piece[0].offset;
    const std::uint64_t scratch = scratch_bytes(piece);
    const auto buffer = std::make_shared<Buffer>(size, scratch);
    fill(buffer->data.get());
    if (scratch > 0) buffer->reservation.shrink(bytes_amount(scratch));
    last_ = {{buffer->data.get(), size}, buffer};
    if (end_offset(piece) < end_offset(parts_)) emit_(std::move(last_));
  }

  void complete() override { emit_(std::move(last_)); }

 private:
  const Parts parts_;
  const Emit& emit_;
  OwnedBytes last_;
};

void stream_cached(const Part& part, Placement placement, const Poll& poll, const Emit& emit) {
  const Plan& plan = *part.plan;
  if (plan.bytes() < kMessageBytes) {
    const std::uint64_t size = byte_size(plan.dtype, part.count);
    const auto buffer = std::make_shared<Buffer>(size, 0);
    read_all(placement.segment->file().get(), {buffer->data.get(), size}, "cannot read the cache",
             placement.offset + byte_size(plan.dtype, part.first));
    return emit({{buffer->data.get(), size}, buffer});
  }
  Mapping mapping(placement.segment->file().get(), placement.offset, plan.bytes(),
                  Mapping::Access::read);
  const Bytes whole = mapping.bytes();
  const auto owner =
      std::make_shared<std::pair<Placement, Mapping>>(std::move(placement), std::move(mapping));
  for (Pieces pieces({&part, 1}, kMessageBytes); !pieces.is_done();) {
    poll();
    const Part piece = pieces.next().at(0);
    emit({whole.subspan(byte_size(plan.dtype, piece.first), byte_size(plan.dtype, piece.count)),
          owner});
  }
}

}  // namespace

void stream(const Snapshot& snapshot, Cache& cache, std::vector<Part> parts, Use use,
            const Poll& poll, const Emit& emit) {
  std::erase_if(parts, [](const Part& part) { return part.count == 0; });
  std::uint64_t offset = 0;
  for (Part& part : parts) {
    part.offset = std::exchange(offset, offset + byte_size(part.plan->dtype, part.count));
  }

  auto unsent = parts.begin();
  const auto read_until = [&](auto end) {
    if (unsent == end) return;
    StreamTarget target({unsent, end}, emit);
    const std::array<Target*, 1> targets{&target};
    snapshot.read({targets, poll, run_position(use, *unsent->plan), kMessageBytes});
  };
  for (auto part = parts.begin(); part != parts.end(); ++part) {
    // Among many, a small result is quicker to decode again than to map.
    if (part->plan->bytes() < kMessageBytes && use != Use::lookup) continue;
    std::optional<Placement> placement = cache.peek(snapshot, *part->plan);
    if (!placement) continue;
    read_until(part);
    snapshot.check_unchanged({part, 1});
    stream_cached(*part, std::move(*placement), poll, emit);
    unsent = part + 1;
  }
  read_until(parts.end());
}

}  // namespace tensord
