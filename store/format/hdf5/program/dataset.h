#pragma once

#include <functional>
#include <string>

#include "store/format/hdf5/program/element.h"
#include "store/format/hdf5/wire.h"

namespace tensord::hdf5 {

/// Describes an open dataset. Throws, with a reason for `skipped`, if it cannot be served.
Dataset describe_dataset(hid_t dataset, std::string path);

/// Reads boxes of one dataset.
class DatasetReader {
 public:
  DatasetReader(hid_t file, const std::string& path, std::uint64_t cache_bytes);

  bool suits(const Query& query) const {
    return about_.path == query.path && cache_bytes_ == query.cache_bytes;
  }

  /// A bound on the memory that reading needs, and on the bytes that `box` makes it decode.
  std::uint64_t memory_bytes() const { return about_.chunking.memory_bytes(cache_bytes_); }
  std::uint64_t work_bytes(const Box& box) const;

  /// Emits the elements of `box` in order, at most kMaxPayloadBytes at a time.
  void read(Box box, const std::function<void(Bytes)>& emit);

 private:
  void read_at_once(const Box& box, const std::function<void(Bytes)>& emit);

  Handle dataset_;
  Dataset about_;
  Element element_;
  std::size_t rank_ = 0;
  std::uint64_t element_bytes_ = 0;
  /// Empty if it is not chunked.
  Shape chunk_;
  std::uint64_t cache_bytes_ = 0;
  std::vector<std::byte> buffer_;
};

}  // namespace tensord::hdf5
