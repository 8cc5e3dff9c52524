# A project of its own: copy this folder to start a worker.
cmake_minimum_required(VERSION 3.20)
project(encoder LANGUAGES CXX)

if(NOT TARGET tensord::tensord)
  find_package(tensord REQUIRED)
endif()

add_executable(encoder encoder.cc)
target_link_libraries(encoder PRIVATE tensord::tensord)
