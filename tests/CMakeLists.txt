find_package(doctest REQUIRED)

# Tests wait on the code under test, so optimising them would only slow the build.
add_compile_options(-O0)
# Tests may include any folder.
include_directories(${PROJECT_SOURCE_DIR})

add_library(test_support STATIC support/expect.cc support/main.cc)
target_link_libraries(test_support PUBLIC tensord_cache doctest::doctest)
target_compile_definitions(test_support PUBLIC DOCTEST_CONFIG_SUPER_FAST_ASSERTS)

# tensord_test(NAME SOURCE...) builds build/tests/NAME_test and registers it with CTest.
function(tensord_test name)
  add_executable(${name}_test ${ARGN})
  target_link_libraries(${name}_test PRIVATE test_support)
  set_target_properties(${name}_test PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
  add_test(NAME ${name} COMMAND ${name}_test)
  set_tests_properties(${name} PROPERTIES TIMEOUT 600)
endfunction()

# Real daemons, child processes and sample checkpoints, for tests and benchmarks alike.
add_library(harness STATIC support/daemon.cc support/memory_group.cc support/naive.cc
  support/process.cc support/sample.cc)
target_link_libraries(harness PUBLIC tensord_client)
set_source_files_properties(support/daemon.cc PROPERTIES
  COMPILE_DEFINITIONS TENSORD_BIN="${PROJECT_BINARY_DIR}/bin")
set_source_files_properties(support/sample.cc PROPERTIES COMPILE_OPTIONS -O2)
add_dependencies(harness tensord tensorctl tensord-hdf5 tensord-keeper)

find_package(HDF5 REQUIRED COMPONENTS C)
pkg_check_modules(zip REQUIRED IMPORTED_TARGET libzip)
add_library(grid STATIC support/grid.cc)
target_compile_options(grid PRIVATE -O2)
target_link_libraries(grid PUBLIC harness PRIVATE HDF5::HDF5 PkgConfig::zip)

add_subdirectory(bench)
add_subdirectory(daemon)
add_subdirectory(example)
add_subdirectory(format)
add_subdirectory(fuzz)
add_subdirectory(gpu)
add_subdirectory(system)
add_subdirectory(soak)
add_subdirectory(store)
