# It has the name of NVIDIA's library, so a process that has it on its path takes it for that.
add_library(stand_in SHARED stand_in.cc)
target_include_directories(stand_in PRIVATE ${PROJECT_SOURCE_DIR}/include)
target_compile_options(stand_in PRIVATE -O2)
set_target_properties(stand_in PROPERTIES
  OUTPUT_NAME cuda SUFFIX .so.1 LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/stand-in)

tensord_test(gpu gpu_test.cc rules_test.cc)
target_link_libraries(gpu_test PRIVATE harness stand_in)
target_include_directories(gpu_test SYSTEM PRIVATE ${DLPACK_INCLUDE_DIR})
target_compile_definitions(gpu_test PRIVATE
  STAND_IN_FOLDER="${PROJECT_BINARY_DIR}/tests/stand-in" TENSORD_SOURCE="${PROJECT_SOURCE_DIR}")
