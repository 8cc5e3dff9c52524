find_package(HDF5 1.10.3 REQUIRED COMPONENTS C)
pkg_check_modules(lzf REQUIRED IMPORTED_TARGET liblzf)

# The only target that links libhdf5. ../helper.cc says where it is looked for.
add_executable(tensord-hdf5 dataset.cc element.cc file.cc listing.cc lzf_filter.cc main.cc)
tensord_headers(tensord-hdf5)
target_link_libraries(tensord-hdf5 PRIVATE tensord_format HDF5::HDF5 PkgConfig::lzf)
if(TENSORD_SANITIZE)
  target_compile_definitions(tensord-hdf5 PRIVATE TENSORD_SANITISED)
endif()
set_target_properties(tensord-hdf5 PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/libexec/tensord)
if(NOT SKBUILD)
  install(TARGETS tensord-hdf5 DESTINATION libexec/tensord)
endif()
