find_package(spdlog REQUIRED)
find_package(tomlplusplus REQUIRED)
find_package(prometheus-cpp CONFIG REQUIRED)
find_library(GRPC_REFLECTION grpc++_reflection HINTS ${grpc_LIBRARY_DIRS} REQUIRED)

add_subdirectory(socket)
add_subdirectory(keeper)
add_subdirectory(upstream)

add_custom_command(
  OUTPUT health.pb.cc health.pb.h
  COMMAND ${PROTOC} -I ${CMAKE_CURRENT_SOURCE_DIR} --cpp_out . health.proto
  DEPENDS health.proto)

add_executable(tensord
  ${CMAKE_CURRENT_BINARY_DIR}/health.pb.cc
  acceptor.cc
  config.cc
  credentials.cc
  daemon.cc
  gpus.cc grpc_calls.cc
  grpc_opens.cc
  grpc_server.cc
  heap.cc
  local_connection.cc
  local_server.cc
  log.cc
  main.cc
  metrics.cc
  preload.cc
  settings.cc)
tensord_headers(tensord)
target_compile_definitions(tensord PRIVATE TENSORD_VERSION="${PROJECT_VERSION}")
target_link_libraries(tensord PRIVATE
  tensord_keeping tensord_upstream Boost::headers CLI11::CLI11 nlohmann_json::nlohmann_json OpenSSL::SSL
  ${GRPC_REFLECTION} PkgConfig::grpc prometheus-cpp::pull spdlog::spdlog
  tomlplusplus::tomlplusplus)
# These run once, at the start, and take long to optimise.
set_source_files_properties(config.cc log.cc PROPERTIES COMPILE_OPTIONS -O0)
