find_path(DLPACK_INCLUDE_DIR dlpack/dlpack.h REQUIRED)

# The project's own programs link this, and reach the internals. Workers link libtensord.
add_library(tensord_client STATIC
  checkpoint.cc
  client.cc
  collector.cc
  dlpack.cc
  embedded_transport.cc
  fetch.cc
  grpc_transport.cc
  hold.cc
  link.cc
  local_transport.cc
  mapper.cc
  neighbours.cc
  receiver.cc
  tensor.cc
  var_builder.cc
  weight_map.cc)
target_include_directories(tensord_client SYSTEM PRIVATE ${DLPACK_INCLUDE_DIR})
target_link_libraries(tensord_client PUBLIC tensord_service PRIVATE PkgConfig::grpc)

add_library(tensord_shared SHARED $<TARGET_OBJECTS:tensord_client> $<TARGET_OBJECTS:tensord_tensor>)
add_library(tensord::tensord ALIAS tensord_shared)
target_link_libraries(tensord_shared PRIVATE tensord_service PkgConfig::grpc)
target_link_options(tensord_shared PRIVATE -Wl,--no-undefined)
target_include_directories(tensord_shared PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_compile_features(tensord_shared PUBLIC cxx_std_20)
set_target_properties(tensord_shared PROPERTIES
  OUTPUT_NAME tensord EXPORT_NAME tensord
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})

add_executable(tensorctl
  cli/arguments.cc
  cli/commands.cc
  cli/get.cc
  cli/inspect.cc
  cli/main.cc
  cli/manage.cc
  cli/output.cc
  cli/output_file.cc
  cli/transfer.cc)
target_compile_definitions(tensorctl PRIVATE TENSORD_VERSION="${PROJECT_VERSION}")
target_link_libraries(tensorctl PRIVATE
  tensord_client CLI11::CLI11 nlohmann_json::nlohmann_json OpenSSL::Crypto)
# It runs once, and takes long to optimise.
set_source_files_properties(cli/arguments.cc PROPERTIES COMPILE_OPTIONS -O0)
