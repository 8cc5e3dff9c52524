find_package(ZLIB REQUIRED)
pkg_check_modules(zip REQUIRED IMPORTED_TARGET libzip)

tensord_folder(format SOURCES
  archive.cc
  byte_stream.cc
  cursor.cc
  file_name.cc
  folder.cc
  foreign.cc
  format.cc
  gather.cc
  gguf.cc
  gguf_metadata.cc
  hdf5/hdf5.cc
  hdf5/helper.cc
  hdf5/wire.cc
  index.cc
  inflate.cc
  json_limits.cc
  numpy.cc
  numpy_dtype.cc
  onnx/onnx.cc
  onnx/protobuf.cc
  pipeline.cc
  pytorch/assembly.cc
  pytorch/distributed.cc
  pytorch/exported.cc
  pytorch/latin1.cc
  pytorch/pickle.cc
  pytorch/pytorch.cc
  pytorch/rebuild.cc
  pytorch/walk.cc
  quantised/builder.cc
  quantised/schemes.cc
  quantised/settings.cc
  region.cc
  safetensors.cc
  shard_index.cc
  shelf.cc
  tar.cc
  trailing.cc
  zip.cc
  USES tensord_os tensord_tensor
  PRIVATE Boost::headers PkgConfig::zip simdjson::simdjson ZLIB::ZLIB ${CMAKE_DL_LIBS})

add_subdirectory(hdf5/program)
