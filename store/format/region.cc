#include "store/format/region.h"

#include <fcntl.h>
#include <unistd.h>

#include "store/base/fail.h"
#include "store/base/text.h"
#include "store/format/byte_stream.h"
#include "store/format/cursor.h"

namespace tensord {

Region::Region(const Input& input)
    : mapping_(input.bytes.data() - input.start, input.start + input.bytes.size()),
      descriptor_(input.descriptor),
      file_(input.number),
      offset_(input.start),
      size_(input.bytes.size()),
      ends_file_(true) {}

Region::Region(const Region& source, std::shared_ptr<const ByteStream> stream, std::uint64_t size)
    : file_(source.file_), stream_(std::move(stream)), size_(size) {}

void Region::check(std::uint64_t start, std::uint64_t size) const {
  if (start > size_ || size > size_ - start) {
    fail(ErrorCode::bad_checkpoint, "{} bytes should lie from byte {}, but the data ends at {}{}",
         with_commas(size), with_commas(start), with_commas(size_), download_hint(ends_file_));
  }
}

Region Region::part(std::uint64_t start, std::uint64_t size) const {
  check(start, size);
  Region part = *this;
  part.offset_ += start;
  part.size_ = size;
  part.ends_file_ = false;
  return part;
}

Region Region::from(std::uint64_t start) const {
  Region rest = part(start, size_ - std::min(start, size_));
  rest.ends_file_ = ends_file_;
  return rest;
}

void Region::copy(std::uint64_t start, std::span<std::byte> out) const {
  check(start, out.size());
  if (stream_ && !out.empty()) return stream_->copy(offset_ + start, out);
  while (!out.empty()) {
    const ssize_t got =
        TEMP_FAILURE_RETRY(pread(descriptor_, out.data(), out.size(), offset_ + start));
    if (got < 0) fail_system("cannot read the file");
    if (got == 0) fail(ErrorCode::changed, "the file has changed: it was cut short. Reopen it.");
    start += got;
    out = out.subspan(got);
  }
}

std::string Region::text(std::uint64_t start, std::uint64_t size) const {
  check(start, size);
  std::string text(size, '\0');
  copy(start, std::as_writable_bytes(std::span(text)));
  return text;
}

void Region::expect(std::uint64_t start, std::uint64_t size) const {
  if (!stream_) posix_fadvise(descriptor_, offset_ + start, size, POSIX_FADV_WILLNEED);
}

void Region::place(Entry& entry, std::uint64_t start) const {
  const std::uint64_t bytes = byte_size(entry.dtype, element_span(entry));
  if (bytes == 0) start = 0;
  check(start, bytes);
  if (stream_ && info(entry.dtype).block_length > 1) {
    fail(ErrorCode::unsupported, "{} is served only from an archive that is not compressed",
         to_string(entry.dtype));
  }
  entry.file = file_;
  entry.offset = offset_ + start;
  entry.unpacker = stream_;
}

}  // namespace tensord
