find_path(DLPACK_INCLUDE_DIR dlpack/dlpack.h REQUIRED)

add_subdirectory(transport)

# The project's own programs link this, and reach the internals. Workers link libtensord.
tensord_folder(client
  SOURCES checkpoint.cc client.cc collector.cc dlpack.cc fetch.cc gpu_copy.cc gpu_mapper.cc
          hold.cc link.cc mapper.cc naming.cc receiver.cc share.cc shared_range.cc tensor.cc
          var_builder.cc weight_map.cc
  USES tensord_transport)
target_include_directories(tensord_client SYSTEM PRIVATE ${DLPACK_INCLUDE_DIR})

add_library(tensord_shared SHARED
  $<TARGET_OBJECTS:tensord_base> $<TARGET_OBJECTS:tensord_tensor> $<TARGET_OBJECTS:tensord_client>)
add_library(tensord::tensord ALIAS tensord_shared)
target_link_libraries(tensord_shared PRIVATE tensord_transport)
target_link_options(tensord_shared PRIVATE -Wl,--no-undefined)
target_include_directories(tensord_shared PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_compile_features(tensord_shared PUBLIC cxx_std_20)
set_target_properties(tensord_shared PROPERTIES
  OUTPUT_NAME tensord EXPORT_NAME tensord
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})

add_subdirectory(cli)
