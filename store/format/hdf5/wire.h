// The messages between the store and tensord-hdf5, which travel in the frames of store/os/frame.h.
//
// The store sends one call, with the file's descriptor. The helper answers with any number of
// replies, and then with an end or an error. It runs libhdf5 on files that anyone may have written,
// so the store trusts its answers no more than it does a file.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "store/format/index.h"

namespace tensord::hdf5 {

/// The helper's one argument. It changes whenever anything in this file does.
inline constexpr std::string_view kProtocolFlag = "--protocol=3";
inline constexpr std::uint32_t kMaxPayloadBytes = 8 << 20;
/// For a chunk, and for the cache of chunks.
inline constexpr std::uint64_t kMaxChunkBytes = 1 << 30;

/// The `code` of a frame: the first two are calls, and the rest are replies.
enum class Kind : std::uint8_t { list, read, dataset, skipped, attribute, data };

/// Where an HDF5 file lies within the file whose descriptor is sent.
struct Place {
  /// Equal only for one file, so that the helper can keep it open between requests.
  std::uint64_t serial = 0;
  std::uint64_t offset = 0;
  std::uint64_t packed_size = 0;
  std::uint64_t size = 0;
  std::uint64_t is_deflated = 0;
};

/// For `list` and `read`. Only the second has a dataset's path, and a box of it.
struct Query {
  Place place;
  std::string path{};
  Box box{};
  /// How much the helper may keep of the chunks that it has decoded.
  std::uint64_t cache_bytes = 0;
};

struct Chunking {
  /// Of one chunk, or 0 if the dataset has none.
  std::uint64_t chunk_bytes = 0;
  /// Of the chunks that one row crosses. With those in its cache, the helper decodes each once.
  std::uint64_t row_bytes = 0;

  /// The most that decoding takes. A filter holds its input, and an output that it doubles.
  std::uint64_t memory_bytes(std::uint64_t cache_bytes) const {
    return cache_bytes + 4 * chunk_bytes;
  }
};

struct Dataset {
  std::string path;
  DType dtype = DType::f32;
  Shape shape{};
  bool big_endian = false;
  bool has_checksums = false;
  Chunking chunking{};
  /// Where the elements lie in the HDF5 file, if they are contiguous and need no conversion.
  std::optional<std::uint64_t> offset{};
};

/// For `skipped`, a path and a reason. For `attribute`, a name and a value.
struct TextPair {
  std::string first;
  std::string second;
};

std::string encode(const Query& query);
std::string encode(const Dataset& dataset);
std::string encode(const TextPair& pair);

/// These throw on a malformed payload.
Query decode_query(std::string_view payload);
Dataset decode_dataset(std::string_view payload);
TextPair decode_pair(std::string_view payload);

}  // namespace tensord::hdf5
