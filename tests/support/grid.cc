#include "tests/support/grid.h"

#include <fmt/core.h>
#include <hdf5.h>
#include <zip.h>

#include "tests/support/process.h"

namespace tensord::test {
namespace {

float value_at(std::int64_t row, std::int64_t column) {
  return static_cast<float>((7 * row + column) % 251);
}

}  // namespace

void write_grid_npz(const std::string& path, std::int64_t rows, std::int64_t columns) {
  std::string npy = fmt::format(
      "\x93NUMPY\1{0}v{0}{1:117}\n", '\0',
      fmt::format("{{'descr': '<f4', 'fortran_order': True, 'shape': ({}, {})}}", rows, columns));
  std::vector<float> line(rows);
  for (std::int64_t column = 0; column < columns; ++column) {
    for (std::int64_t row = 0; row < rows; ++row) line[row] = value_at(row, column);
    npy.append(reinterpret_cast<const char*>(line.data()), rows * sizeof(float));
  }
  zip_t* zip = zip_open(path.c_str(), ZIP_CREATE | ZIP_TRUNCATE, nullptr);
  require(zip != nullptr &&
              zip_file_add(zip, "grid.npy", zip_source_buffer(zip, npy.data(), npy.size(), 0), 0) ==
                  0 &&
              zip_set_file_compression(zip, 0, ZIP_CM_DEFLATE, 1) == 0 && zip_close(zip) == 0,
          path + " is written");
}

void write_grid_hdf5(const std::string& path, std::int64_t rows, std::int64_t columns,
                     const Shape& chunk) {
  std::vector<float> values(rows * columns);
  for (std::int64_t i = 0; i < rows * columns; ++i) values[i] = value_at(i / columns, i % columns);
  const std::array<hsize_t, 2> sizes{hsize_t(rows), hsize_t(columns)};
  const std::array<hsize_t, 2> chunk_sizes{hsize_t(chunk[0]), hsize_t(chunk[1])};
  const hid_t file = H5Fcreate(path.c_str(), H5F_ACC_TRUNC, H5P_DEFAULT, H5P_DEFAULT);
  const hid_t space = H5Screate_simple(2, sizes.data(), nullptr);
  const hid_t creation = H5Pcreate(H5P_DATASET_CREATE);
  require(H5Pset_chunk(creation, 2, chunk_sizes.data()) >= 0 && H5Pset_deflate(creation, 1) >= 0,
          "libhdf5 has gzip");
  const hid_t dataset =
      H5Dcreate2(file, "grid", H5T_NATIVE_FLOAT, space, H5P_DEFAULT, creation, H5P_DEFAULT);
  require(H5Dwrite(dataset, H5T_NATIVE_FLOAT, H5S_ALL, H5S_ALL, H5P_DEFAULT, values.data()) >= 0 &&
              H5Dclose(dataset) >= 0 && H5Pclose(creation) >= 0 && H5Sclose(space) >= 0 &&
              H5Fclose(file) >= 0,
          path + " is written");
}

void get_grid_rows(const Checkpoint& checkpoint, std::int64_t first, std::int64_t count,
                   const CallOptions& call) {
  const Tensor tensor =
      checkpoint.get("grid", {.slice = {Range{first, first + count}}, .call = call});
  const std::span values = tensor.span<float>();
  const std::int64_t columns = tensor.shape().at(1);
  bool is_right = std::ssize(values) == count * columns;
  for (std::int64_t i = 0; is_right && i < count * columns; ++i) {
    is_right = values[i] == value_at(first + i / columns, i % columns);
  }
  require(is_right, "the rows of the grid are right");
}

}  // namespace tensord::test
