tensord_folder(keeping
  SOURCES remote_depot.cc
  USES tensord_socket)

add_executable(tensord-keeper main.cc)
target_compile_definitions(tensord-keeper PRIVATE TENSORD_VERSION="${PROJECT_VERSION}")
target_link_libraries(tensord-keeper PRIVATE tensord_keeping -Wl,--as-needed)
