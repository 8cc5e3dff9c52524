#include "store/format/hdf5/program/dataset.h"

#include <algorithm>
#include <array>

#include "store/base/fail.h"
#include "store/base/text.h"
#include "store/format/gather.h"

namespace tensord::hdf5 {
namespace {

using Sizes = std::array<hsize_t, H5S_MAX_RANK>;

constexpr std::uint64_t kMostCached = 1 << 16;
/// libhdf5 allocates some kilobytes for each chunk of a read.
constexpr std::uint64_t kChunksAtOnce = 4096;

Shape chunk_of(hid_t creation) {
  if (H5Pget_layout(creation) != H5D_CHUNKED) return {};
  Sizes sizes{};
  const int rank = checked(H5Pget_chunk(creation, sizes.size(), sizes.data()));
  return {sizes.begin(), sizes.begin() + std::min(rank, H5S_MAX_RANK)};
}

/// At most how many chunks `box` touches.
std::uint64_t chunks_in(const Shape& chunk, const Box& box) {
  std::uint64_t count = 1;
  for (std::size_t dim = 0; dim < chunk.size(); ++dim) {
    const Run run = box.at(dim);
    const std::int64_t last = run.start + (run.count - 1) * run.step;
    count *= std::min(run.count, last / chunk[dim] - run.start / chunk[dim] + 1);
  }
  return count;
}

Chunking chunking_of(const Shape& shape, const Shape& chunk, std::uint64_t element_bytes) {
  if (chunk.empty()) return {};
  Box row;
  for (const std::int64_t size : shape) row.push_back({0, 1, size});
  // Reading in order never returns to a chunk along leading dimensions in which chunks are one
  // index thick.
  for (std::size_t dim = 0; dim < chunk.size() && (dim == 0 || chunk[dim - 1] == 1); ++dim) {
    row[dim].count = 1;
  }
  const std::uint64_t bytes = element_count(chunk) * element_bytes;
  return {bytes, std::min(std::min(chunks_in(chunk, row), kMostCached) * bytes, kMaxChunkBytes)};
}

/// Throws if a filter is unavailable. Returns whether one is a checksum.
bool check_filters(hid_t creation) {
  bool has_checksums = false;
  for (int i = 0; i < checked(H5Pget_nfilters(creation)); ++i) {
    std::array<char, 48> name{};
    const H5Z_filter_t filter = checked(
        H5Pget_filter2(creation, i, nullptr, nullptr, nullptr, name.size(), name.data(), nullptr));
    if (H5Zfilter_avail(filter) <= 0) {
      fail(ErrorCode::unsupported,
           "it needs HDF5's filter {} {}. Install that plugin, or rewrite the file with h5repack.",
           filter, quote(name.data()));
    }
    has_checksums |= filter == H5Z_FILTER_FLETCHER32;
  }
  return has_checksums;
}

}  // namespace

Dataset describe_dataset(hid_t dataset, std::string path) {
  // First, because even the shape of a virtual dataset can depend on other files.
  const Handle creation(H5Dget_create_plist(dataset));
  const H5D_layout_t layout = checked(H5Pget_layout(creation));
  if (layout == H5D_VIRTUAL) {
    fail(ErrorCode::unsupported, "it is a virtual dataset, whose sources are not followed");
  }
  if (H5Pget_external_count(creation) != 0) {
    fail(ErrorCode::unsupported, "it has external storage, in a file that is not opened");
  }
  const Element element = element_of(dataset);
  const Handle space(H5Dget_space(dataset));
  if (H5Sget_simple_extent_type(space) == H5S_NULL) {
    fail(ErrorCode::unsupported, "it has a null dataspace, with no shape");
  }
  Sizes sizes{};
  const int rank = checked(H5Sget_simple_extent_dims(space, sizes.data(), nullptr));
  Dataset about{std::move(path), element.dtype, Shape(sizes.begin(), sizes.begin() + rank),
                element.big_endian, check_filters(creation)};
  about.shape.insert(about.shape.end(), element.inner.begin(), element.inner.end());

  const Shape chunk = chunk_of(creation);
  const std::uint64_t element_bytes = H5Tget_size(element.type);
  if (about.shape.size() > kMaxRank || element_bytes > kMaxPayloadBytes ||
      std::uint64_t(element_count(chunk)) > kMaxChunkBytes / element_bytes) {
    fail(ErrorCode::unsupported, "it is past the limit of {} in a chunk, or {} in an element",
         human_bytes(kMaxChunkBytes), human_bytes(kMaxPayloadBytes));
  }
  if (layout == H5D_CHUNKED && (std::ssize(chunk) != rank || element_count(chunk) == 0)) {
    fail(ErrorCode::bad_checkpoint, "its chunks, of {}, do not fit it", shape_text(chunk));
  }
  const std::uint64_t bytes = byte_size(about.dtype, about.shape);
  about.chunking = chunking_of(about.shape, chunk, element_bytes);
  // One that was never written has no storage, and reads as its fill value.
  const hsize_t stored = layout == H5D_CONTIGUOUS ? H5Dget_storage_size(dataset) : 0;
  if (stored > 0 && !element.is_converted) {
    if (stored < bytes) fail(ErrorCode::bad_checkpoint, "it has less data than its shape needs");
    about.offset = H5Dget_offset(dataset);
  }
  return about;
}

DatasetReader::DatasetReader(hid_t file, const std::string& path, std::uint64_t cache_bytes)
    : dataset_(H5Dopen2(file, path.c_str(), H5P_DEFAULT)),
      about_(describe_dataset(dataset_, path)),
      element_(element_of(dataset_)),
      rank_(about_.shape.size() - element_.inner.size()),
      element_bytes_(H5Tget_size(element_.type)),
      chunk_(chunk_of(Handle(H5Dget_create_plist(dataset_)))),
      cache_bytes_(cache_bytes) {
  if (chunk_.empty()) return;
  const std::uint64_t cached = std::min(cache_bytes / about_.chunking.chunk_bytes, kMostCached);
  // The cache is fixed when a dataset is first opened.
  const Handle access(H5Pcreate(H5P_DATASET_ACCESS));
  checked(H5Pset_chunk_cache(access, 8 * cached + 1, cache_bytes_, 0));
  dataset_ = Handle();
  dataset_ = Handle(H5Dopen2(file, path.c_str(), access));
}

std::uint64_t DatasetReader::work_bytes(const Box& box) const {
  constexpr std::uint64_t kChunkOverheadBytes = 4096;
  return std::min<std::uint64_t>(chunks_in(chunk_, box), 1 << 30) *
             (about_.chunking.chunk_bytes + kChunkOverheadBytes) +
         byte_size(about_.dtype, element_count(box));
}

void DatasetReader::read(Box box, const std::function<void(Bytes)>& emit) {
  if (box.size() != about_.shape.size()) fail(ErrorCode::changed, "its shape has changed");
  const Box outer(box.begin(), box.begin() + rank_);
  if (std::uint64_t(element_count(outer)) <= kMaxPayloadBytes / element_bytes_ &&
      chunks_in(chunk_, box) <= kChunksAtOnce) {
    return read_at_once(box, emit);
  }
  Run& run = *std::ranges::find_if(box, [](Run one) { return one.count > 1; });
  const Run whole = run;
  run.count /= 2;
  read(box, emit);
  run = {whole.start + run.count * whole.step, whole.step, whole.count - run.count};
  read(box, emit);
}

void DatasetReader::read_at_once(const Box& box, const std::function<void(Bytes)>& emit) {
  Sizes start{}, step{}, count{};
  std::int64_t elements = 1;
  for (std::size_t dim = 0; dim < rank_; ++dim) {
    start[dim] = box[dim].start;
    step[dim] = box[dim].step;
    count[dim] = box[dim].count;
    elements *= box[dim].count;
  }
  const Handle source(H5Dget_space(dataset_));
  if (rank_ > 0) {
    checked(H5Sselect_hyperslab(source, H5S_SELECT_SET, start.data(), step.data(), count.data(),
                                nullptr));
  }
  // If the target has the source's rank, libhdf5 copies whole chunks rather than single elements.
  const Handle target(H5Screate_simple(rank_, count.data(), nullptr));
  // Where no fill value is defined, libhdf5 leaves the elements that were never written alone.
  buffer_.assign(elements * element_bytes_, std::byte{0});
  checked(H5Dread(dataset_, element_.type, target, source, H5P_DEFAULT, buffer_.data()));
  if (element_.inner.empty()) return emit(buffer_);

  // libhdf5 cannot select within an element that is an array.
  Entry arrays{.shape = element_.inner};
  arrays.shape.insert(arrays.shape.begin(), elements);
  Box wanted(box.begin() + rank_, box.end());
  wanted.insert(wanted.begin(), {0, 1, elements});
  const Layout layout(arrays, wanted);
  const std::size_t width = info(about_.dtype).block_bytes;
  std::vector<std::byte> selected(element_count(wanted) * width);
  gather(layout, width, &buffer_[layout.start * width], selected.data());
  emit(selected);
}

}  // namespace tensord::hdf5
