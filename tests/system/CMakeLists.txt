# The test of the .deb builds this folder by itself, as a user's project.
if(NOT TARGET tensord::tensord)
  cmake_minimum_required(VERSION 3.25)
  project(system_model CXX)
  find_package(tensord 0.2 REQUIRED)
endif()

add_executable(system_model model.cc)
target_link_libraries(system_model PRIVATE tensord::tensord)
target_compile_options(system_model PRIVATE -O2)
set_target_properties(system_model PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/tests)
