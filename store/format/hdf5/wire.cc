#include "store/format/hdf5/wire.h"

#include "store/base/fail.h"
#include "store/format/cursor.h"

namespace tensord::hdf5 {
namespace {

constexpr std::uint64_t kNoOffset = -1;

Cursor reader(std::string_view payload) {
  return {std::as_bytes(std::span(payload)), "a message of the HDF5 helper"};
}

template <typename Item>
std::vector<Item> read_dimensions(Cursor& cursor) {
  const auto rank = cursor.read<std::uint32_t>();
  check_limit(rank, kMaxRank, "dimensions");
  std::vector<Item> items(rank);
  for (Item& item : items) item = cursor.read<Item>();
  return items;
}

}  // namespace

std::string encode(const Query& query) {
  Writer out;
  out.plain(query.place).sequence(query.path).sequence(query.box);
  return out.plain(query.cache_bytes).bytes;
}

Query decode_query(std::string_view payload) {
  Cursor in = reader(payload);
  return {in.read<Place>(), in.string(), read_dimensions<Run>(in), in.read<std::uint64_t>()};
}

std::string encode(const Dataset& dataset) {
  Writer out;
  out.sequence(dataset.path).plain(dataset.dtype).sequence(dataset.shape);
  out.plain(dataset.big_endian).plain(dataset.has_checksums).plain(dataset.chunking);
  return out.plain(dataset.offset.value_or(kNoOffset)).bytes;
}

Dataset decode_dataset(std::string_view payload) {
  Cursor in = reader(payload);
  Dataset dataset{in.string(),
                  in.read<DType>(),
                  read_dimensions<std::int64_t>(in),
                  in.read<std::uint8_t>() != 0,
                  in.read<std::uint8_t>() != 0,
                  in.read<Chunking>()};
  check_limit(std::max(dataset.chunking.chunk_bytes, dataset.chunking.row_bytes), kMaxChunkBytes,
              "bytes of chunks");
  if (const auto offset = in.read<std::uint64_t>(); offset != kNoOffset) dataset.offset = offset;
  if (dataset.dtype > DType::c128 || info(dataset.dtype).block_length > 1) {
    fail(ErrorCode::bad_checkpoint, "the HDF5 helper named a dtype that HDF5 does not have");
  }
  return dataset;
}

std::string encode(const TextPair& pair) {
  return Writer().sequence(pair.first).sequence(pair.second).bytes;
}

TextPair decode_pair(std::string_view payload) {
  Cursor in = reader(payload);
  return {in.string(), in.string()};
}

}  // namespace tensord::hdf5
