#pragma once

#include <functional>
#include <string>

#include "store/format/hdf5/program/element.h"
#include "store/format/hdf5/wire.h"

namespace tensord::hdf5 {

/// Describes an open dataset. Throws, with a reason for `skipped`, if it cannot be served.
Dataset describe_dataset(hid_t dataset, std::string path);

/// Reads boxes of one dataset. Its cache holds the chunks that one row crosses, so that reading
/// row after row decodes each chunk once.
class DatasetReader {
 public:
  DatasetReader(hid_t file, const std::string& path);

  const std::string& path() const { return about_.path; }

  /// A bound on the memory that reading needs, and on the bytes that `box` makes it decode.
  std::uint64_t memory_bytes() const;
  std::uint64_t work_bytes(const Box& box) const;

  /// Emits the elements of `box` in order, at most kMaxPayloadBytes at a time.
  void read(Box box, const std::function<void(Bytes)>& emit);

 private:
  /// At most how many chunks `box` touches.
  std::uint64_t chunks_in(const Box& box) const;
  void read_at_once(const Box& box, const std::function<void(Bytes)>& emit);

  Handle dataset_;
  Dataset about_;
  Element element_;
  std::size_t rank_ = 0;
  std::uint64_t element_bytes_ = 0;
  /// Empty if it is not chunked.
  Shape chunk_;
  std::uint64_t chunk_bytes_ = 0;
  std::uint64_t cache_bytes_ = 0;
  std::vector<std::byte> buffer_;
};

}  // namespace tensord::hdf5
