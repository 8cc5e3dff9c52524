find_package(hwy REQUIRED)

tensord_folder(tensor
  SOURCES convert.cc dequantise.cc derived.cc dtype.cc kernels.cc scale.cc selection.cc slice.cc
          transpose.cc
  USES tensord_base
  PRIVATE hwy::hwy)
# Highway includes each file of kernels again, by name, for every instruction set.
target_include_directories(tensord_tensor PRIVATE .)
# A fused multiply-add would round differently from the formats' own readers.
target_compile_options(tensord_tensor PRIVATE -ffp-contract=off)
set_source_files_properties(dequantise.cc kernels.cc scale.cc transpose.cc
  PROPERTIES COMPILE_OPTIONS -O3)
