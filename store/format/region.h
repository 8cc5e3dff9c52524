#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "store/format/format.h"

namespace tensord {

class ByteStream;

/// A run of bytes, in a file or in a stream that is decoded from one. It lets a reader ignore
/// whether its data is a whole file, a member of an archive, or compressed.
class Region {
 public:
  Region() = default;
  /// The whole file.
  explicit Region(const Input& input);
  /// `size` bytes of a file that is not mapped.
  Region(int descriptor, std::uint64_t size) : descriptor_(descriptor), size_(size) {}
  /// The `size` bytes that `stream` decodes from `source`.
  Region(const Region& source, std::shared_ptr<const ByteStream> stream, std::uint64_t size);

  std::uint64_t size() const { return size_; }
  /// Its file's number, and descriptor. A decoded region has no descriptor.
  std::uint32_t file() const { return file_; }
  int descriptor() const { return descriptor_; }
  /// Where it starts, in its stream if it has one, else in its file.
  std::uint64_t offset() const { return offset_; }
  bool is_decoded() const { return stream_ != nullptr; }
  /// Whether only the end of its file bounds it, so that to lack bytes is to be a short file.
  bool ends_file() const { return ends_file_; }

  /// The bytes in the file's mapping. Not for a decoded region.
  Bytes mapped() const { return mapping_.subspan(offset_, size_); }

  /// These four throw if the range does not lie within the region.
  Region part(std::uint64_t start, std::uint64_t size) const;
  Region from(std::uint64_t start) const;
  /// Reads through the descriptor, which leaves no pages in this process. A memcpy from the
  /// mapping may run backwards, and then a hard disk seeks for every few pages.
  void copy(std::uint64_t start, std::span<std::byte> out) const;
  std::string text(std::uint64_t start, std::uint64_t size) const;

  /// Has the kernel start to read a short range that is about to be copied. It is only a hint.
  void expect(std::uint64_t start, std::uint64_t size) const;

  /// Points `entry`, which has its dtype, shape and strides, at the byte `start`.
  /// Throws if an element would lie outside the region.
  void place(Entry& entry, std::uint64_t start) const;

 private:
  void check(std::uint64_t start, std::uint64_t size) const;

  Bytes mapping_;
  int descriptor_ = -1;
  std::uint32_t file_ = 0;
  std::shared_ptr<const ByteStream> stream_;
  std::uint64_t offset_ = 0;
  std::uint64_t size_ = 0;
  bool ends_file_ = false;
};

}  // namespace tensord
