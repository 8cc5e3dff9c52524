#include "store/format/pytorch/latin1.h"

#include <algorithm>

#include "store/base/fail.h"
#include "store/format/byte_stream.h"

namespace tensord {
namespace {

constexpr std::uint64_t kPageBytes = 64 << 10;

class Latin1 : public ByteStream {
 public:
  explicit Latin1(Region utf8) : utf8_(std::move(utf8)) {}

  void copy(std::uint64_t start, std::span<std::byte> out) const override {
    const std::lock_guard lock(mutex_);
    while (!out.empty()) {
      const std::uint64_t number = std::min<std::uint64_t>(start / kPageBytes, starts_.size() - 1);
      const std::string page = decode_page(number);
      const std::uint64_t within = start - number * kPageBytes;
      if (within < page.size()) {
        const auto copied = page.copy(reinterpret_cast<char*>(out.data()), out.size(), within);
        start += copied;
        out = out.subspan(copied);
      } else if (page.size() < kPageBytes) {
        fail(ErrorCode::bad_checkpoint, "the pickled array has less data than its shape needs");
      }
    }
  }

 private:
  std::string decode_page(std::uint64_t number) const {
    const std::uint64_t start = starts_[number];
    std::string text = utf8_.text(start, std::min(2 * kPageBytes, utf8_.size() - start));
    std::size_t in = 0;
    std::size_t out = 0;
    // Half of all bytes take two in UTF-8, at random, so this avoids a branch on it.
    for (; out < kPageBytes && in < text.size(); ++out) {
      const unsigned first = static_cast<unsigned char>(text[in]);
      const unsigned second = static_cast<unsigned char>(text[in + 1]);
      const unsigned is_pair = first >> 7;
      text[out] = static_cast<char>(first ^ (-is_pair & (first ^ (first << 6 | (second & 0x3f)))));
      in += 1 + is_pair;
    }
    if (out == kPageBytes && number + 1 == starts_.size()) {
      starts_.push_back(start + std::min(in, text.size()));
    }
    text.resize(out);
    return text;
  }

  Region utf8_;
  mutable std::mutex mutex_;
  /// Where each page starts in the text, as far as it has been read.
  mutable std::vector<std::uint64_t> starts_{0};
};

}  // namespace

Region latin1_bytes(const Region& utf8) {
  return {utf8, std::make_shared<Latin1>(utf8), utf8.size()};
}

}  // namespace tensord
