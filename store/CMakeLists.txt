find_package(hwy REQUIRED)
find_package(simdjson REQUIRED)
pkg_check_modules(xxhash REQUIRED IMPORTED_TARGET libxxhash)

# Dtypes, slices and kernels: all that a remote client needs of the store.
add_library(tensord_tensor STATIC
  tensor/convert.cc
  tensor/dequantise.cc
  tensor/dtype.cc
  tensor/fail.cc
  tensor/kernels.cc
  tensor/selection.cc
  tensor/slice.cc
  tensor/text.cc
  os/fd.cc
  os/socket.cc
  os/unique_id.cc)
target_include_directories(tensord_tensor PUBLIC ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(tensord_tensor PUBLIC fmt::fmt PRIVATE hwy::hwy simdjson::simdjson)
# A fused multiply-add would round differently from the formats' own readers.
target_compile_options(tensord_tensor PRIVATE -ffp-contract=off)
set_source_files_properties(tensor/dequantise.cc tensor/kernels.cc PROPERTIES COMPILE_OPTIONS -O3)

add_subdirectory(format)

add_library(tensord_store STATIC
  build.cc
  cache.cc
  catalog.cc
  file_snapshot.cc
  file_source.cc
  fill.cc
  mapped_file.cc
  os/digest.cc
  os/fault_guard.cc
  os/file_system.cc
  os/holds.cc
  os/machine.cc
  os/mapping.cc
  packing.cc
  pager.cc
  pieces.cc
  plan.cc
  roots.cc
  segment.cc
  share.cc
  store.cc
  stream.cc)
target_link_libraries(tensord_store
  PUBLIC tensord_format
  PRIVATE Boost::headers PkgConfig::xxhash Threads::Threads)
# Whatever holds the store needs its helper at run time.
add_dependencies(tensord_store tensord-hdf5)
