#include "store/format/onnx/protobuf.h"

#include <cstring>
#include <mutex>

#include "store/base/fail.h"
#include "store/base/text.h"
#include "store/format/byte_stream.h"

namespace tensord::protobuf {
namespace {

constexpr std::uint64_t kLongestVarint = 10;

class Varints final : public ByteStream {
 public:
  Varints(Region packed, std::uint64_t count, std::size_t width)
      : packed_(std::move(packed)), count_(count), width_(width) {}

  void copy(std::uint64_t start, std::span<std::byte> out) const override {
    const std::uint64_t page_bytes = kPage * width_;
    for (std::uint64_t page = start / page_bytes; !out.empty(); ++page) {
      const std::string numbers = decode(page, start_of(page)).first;
      const std::uint64_t skipped = start - std::min(start, page * page_bytes);
      const std::size_t taken = std::min(out.size(), numbers.size() - skipped);
      std::memcpy(out.data(), &numbers[skipped], taken);
      out = out.subspan(taken);
    }
  }

 private:
  /// In numbers. Where a page starts is known only once those before it have been decoded.
  static constexpr std::uint64_t kPage = 16 << 10;

  /// The page's numbers, and where the next starts.
  std::pair<std::string, std::uint64_t> decode(std::uint64_t page, std::uint64_t at) const {
    const std::uint64_t count = std::min(kPage, count_ - page * kPage);
    const std::string text =
        packed_.text(at, std::min(count * kLongestVarint, packed_.size() - at));
    Cursor cursor(std::as_bytes(std::span(text)), "a tensor's list of numbers");
    std::string numbers(count * width_, '\0');
    for (std::uint64_t i = 0; i < count; ++i) {
      const std::uint64_t value = read_varint(cursor);
      std::memcpy(&numbers[i * width_], &value, width_);
    }
    if (page * kPage + count == count_ && at + cursor.position() != packed_.size()) {
      fail(ErrorCode::bad_checkpoint, "a tensor lists more than its {} numbers",
           with_commas(count_));
    }
    return {std::move(numbers), at + cursor.position()};
  }

  std::uint64_t start_of(std::uint64_t page) const {
    const std::lock_guard lock(mutex_);
    while (starts_.size() <= page)
      starts_.push_back(decode(starts_.size() - 1, starts_.back()).second);
    return starts_[page];
  }

  const Region packed_;
  const std::uint64_t count_;
  const std::size_t width_;
  mutable std::mutex mutex_;
  mutable std::vector<std::uint64_t> starts_{0};
};

class Collected final : public ByteStream {
 public:
  explicit Collected(std::string bytes) : bytes_(std::move(bytes)) {}

  void copy(std::uint64_t start, std::span<std::byte> out) const override {
    std::memcpy(out.data(), &bytes_[start], out.size());
  }

 private:
  const std::string bytes_;
};

}  // namespace

std::uint64_t read_varint(Cursor& cursor) {
  std::uint64_t value = 0;
  for (std::uint64_t i = 0; i < kLongestVarint; ++i) {
    const std::uint64_t byte = cursor.read<std::uint8_t>();
    value |= (byte & 0x7f) << (7 * i);
    if (byte < 0x80) return value;
  }
  fail(ErrorCode::bad_checkpoint, "it is damaged: a number has more than 64 bits");
}

void for_each_field(Bytes message, const std::function<void(const Field&)>& visit, bool ends_file) {
  Cursor cursor(message, "an ONNX message", ends_file);
  while (!cursor.rest().empty()) {
    poll_sometimes();
    const std::uint64_t tag = read_varint(cursor);
    Field field{.number = tag >> 3, .is_delimited = tag % 8 == 2};
    switch (field.number == 0 ? 7 : tag % 8) {
      case 0: field.value = read_varint(cursor); break;
      case 1: field.value = cursor.read<std::uint64_t>(); break;
      case 2: field.bytes = cursor.take(read_varint(cursor)); break;
      case 5: field.value = cursor.read<std::uint32_t>(); break;
      default:
        fail(ErrorCode::bad_checkpoint, "it starts as ONNX does, but is damaged or is not ONNX");
    }
    visit(field);
  }
}

Region varints(const Region& packed, std::uint64_t count, std::size_t width) {
  if (count > packed.size() || count * kLongestVarint < packed.size()) {
    fail(ErrorCode::bad_checkpoint, "its {} bytes cannot be {} numbers", with_commas(packed.size()),
         with_commas(count));
  }
  return {packed, std::make_shared<Varints>(packed, count, width), count * width};
}

Region collected(const Region& file, std::string bytes) {
  const std::uint64_t size = bytes.size();
  return {file, std::make_shared<Collected>(std::move(bytes)), size};
}

}  // namespace tensord::protobuf
