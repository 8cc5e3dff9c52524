// Random access to a deflate stream. Deflate can only be decoded forwards, so a read resumes from a
// saved copy of the decompressor: either one that a recent read left, or one of a bounded number of
// milestones along the stream.
#include "store/format/inflate.h"

#include <zlib.h>

#include <algorithm>
#include <array>
#include <list>

#include "store/base/fail.h"
#include "store/base/text.h"
#include "store/format/byte_stream.h"
#include "store/format/shelf.h"
#include "store/os/heap_meter.h"

namespace tensord {
namespace {

constexpr std::uint64_t kBestRatio = 1032;  // Two bits of deflate give at most 258 bytes.
constexpr std::uint64_t kMilestones = 256;
constexpr std::uint64_t kLeastSpacing = 1 << 20;
constexpr std::size_t kRecent = 32;
constexpr std::uint64_t kInflaterBytes = 40 << 10;  // zlib's window and tables.

/// zlib's state at one place in a stream.
class Inflater {
 public:
  Inflater() {
    if (inflateInit2(&zlib_, -MAX_WBITS) != Z_OK) throw std::bad_alloc();
  }
  Inflater(const Inflater& other) : consumed_(other.consumed_), position_(other.position_) {
    if (inflateCopy(&zlib_, &other.zlib_) != Z_OK) throw std::bad_alloc();
  }
  Inflater& operator=(const Inflater&) = delete;
  ~Inflater() { inflateEnd(&zlib_); }

  std::uint64_t position() const { return position_; }

  /// Fills `out`, which is under 4 GiB.
  void read(const Region& compressed, std::span<std::byte> out) {
    std::array<std::byte, 32 << 10> in;
    zlib_.next_out = reinterpret_cast<Bytef*>(out.data());
    zlib_.avail_out = out.size();
    while (zlib_.avail_out > 0) {
      const auto size = std::min<std::uint64_t>(
          {in.size(), compressed.size() - consumed_, std::uint64_t{zlib_.avail_out} + 512});
      compressed.copy(consumed_, {in.data(), size});
      zlib_.next_in = reinterpret_cast<Bytef*>(in.data());
      zlib_.avail_in = size;
      const int result = inflate(&zlib_, Z_NO_FLUSH);
      consumed_ += size - zlib_.avail_in;
      if (result == Z_MEM_ERROR) throw std::bad_alloc();
      if (result != Z_OK && (result != Z_STREAM_END || zlib_.avail_out > 0)) {
        fail(ErrorCode::bad_checkpoint, "the compressed data is damaged ({}). Download it again.",
             zlib_.msg != nullptr ? zlib_.msg : "it ends early");
      }
    }
    position_ += out.size();
  }

 private:
  mutable z_stream zlib_{};  // inflateCopy takes no const source.
  std::uint64_t consumed_ = 0;
  std::uint64_t position_ = 0;
};

struct Bookmarks {
  Reservation reservation{Expense::decoders};
  std::list<Inflater> milestones;
  std::list<Inflater> recent;

  Inflater nearest_before(std::uint64_t position) const {
    const Inflater* best = nullptr;
    for (const auto* inflaters : {&milestones, &recent}) {
      for (const Inflater& one : *inflaters) {
        if (one.position() <= position && (!best || one.position() > best->position())) best = &one;
      }
    }
    return best != nullptr ? *best : Inflater();
  }

  /// Whether one more can be kept. Without, reads are only slower.
  bool make_room() { return reservation.try_grow(bytes_amount(kInflaterBytes)); }

  void add_recent(const Inflater& inflater) {
    const bool is_full = recent.size() == kRecent || !make_room();
    recent.push_back(inflater);
    if (is_full) recent.pop_front();
  }
};

class Deflated : public ByteStream {
 public:
  Deflated(Region compressed, std::uint64_t size)
      : compressed_(std::move(compressed)),
        size_(size),
        spacing_(std::max(kLeastSpacing, size / kMilestones)) {}

  void copy(std::uint64_t start, std::span<std::byte> out) const override {
    // Reads take turns, so that each can resume where the last one stopped rather than decode the
    // same bytes again.
    const auto turn = turns_.take(0, poll_thread);
    const HeapMeter::Scope unmetered(nullptr);  // Bookmarks have a reservation of their own.
    const std::string key = fmt::format("bookmarks {}", serial_);
    auto marks = shelf::take<Bookmarks>(key);
    if (!marks) marks = std::make_shared<Bookmarks>();

    Inflater inflater = marks->nearest_before(start);
    if (inflater.position() < start) {
      std::vector<std::byte> ignored(std::min(start - inflater.position(), kLeastSpacing / 4));
      while (const auto gap =
                 std::min<std::uint64_t>(start - inflater.position(), ignored.size())) {
        advance(inflater, {ignored.data(), gap}, *marks);
      }
      marks->add_recent(inflater);
    }
    advance(inflater, out, *marks);
    if (size_ < kInflaterBytes) return;
    marks->add_recent(inflater);
    shelf::put(key, marks, marks->reservation.amount());
  }

 private:
  void advance(Inflater& inflater, std::span<std::byte> out, Bookmarks& marks) const {
    while (!out.empty()) {
      const std::size_t step = std::min<std::uint64_t>(out.size(), kLeastSpacing);
      poll_thread();
      inflater.read(compressed_, out.first(step));
      out = out.subspan(step);
      if (inflater.position() / spacing_ > marks.milestones.size() && marks.make_room()) {
        marks.milestones.push_back(inflater);
      }
    }
  }

  Region compressed_;
  std::uint64_t size_;
  std::uint64_t spacing_;
  mutable Turns<int> turns_;
};

}  // namespace

Region inflated(const Region& compressed, std::uint64_t size) {
  if (size / kBestRatio > compressed.size()) {
    fail(ErrorCode::bad_checkpoint, "{} compressed bytes claim to hold {}, which deflate cannot do",
         with_commas(compressed.size()), with_commas(size));
  }
  return {compressed, std::make_shared<Deflated>(compressed, size), size};
}

}  // namespace tensord
