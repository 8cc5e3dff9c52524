find_package(hwy REQUIRED)
find_package(ZLIB REQUIRED)

tensord_test(format
  archive_test.cc
  assembly_test.cc
  checkpoint.cc
  conformance_test.cc
  fixtures.cc
  folder_test.cc
  gguf_test.cc
  hdf5_test.cc
  pytorch_test.cc
  refusal_test.cc)
target_link_libraries(format_test PRIVATE hwy::hwy ZLIB::ZLIB)
set_source_files_properties(fixtures.cc PROPERTIES
  COMPILE_DEFINITIONS TENSORD_FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}/fixtures")
if(TENSORD_SANITIZE)
  target_compile_definitions(format_test PRIVATE TENSORD_SANITISED)
endif()
