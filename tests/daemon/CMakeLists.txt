pkg_check_modules(fuse REQUIRED IMPORTED_TARGET fuse3)

add_executable(faulty_fs ../support/faulty_fs.cc)
target_link_libraries(faulty_fs PRIVATE PkgConfig::fuse)
set_target_properties(faulty_fs PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)

tensord_test(daemon
  access_test.cc
  builder_test.cc
  change_test.cc
  cli_test.cc
  cold_test.cc
  conformance_test.cc
  disk_test.cc
  limit_test.cc
  memory_test.cc
  mount_test.cc
  naming_test.cc
  operation_test.cc
  pin_test.cc
  process_test.cc
  quantised_test.cc
  reload_test.cc
  restart_test.cc
  run_test.cc
  share_test.cc
  stuck_test.cc)
target_link_libraries(daemon_test PRIVATE grid tensord_keeping nlohmann_json::nlohmann_json)
set_source_files_properties(cold_test.cc disk_test.cc stuck_test.cc PROPERTIES
  COMPILE_DEFINITIONS FAULTY_FS="${PROJECT_BINARY_DIR}/tests/faulty_fs")
set_source_files_properties(operation_test.cc quantised_test.cc restart_test.cc PROPERTIES
  COMPILE_DEFINITIONS TENSORD_SOURCE="${PROJECT_SOURCE_DIR}")
add_dependencies(daemon_test faulty_fs)

tensord_test(upstream upstream_test.cc ../support/relay.cc)
target_link_libraries(upstream_test PRIVATE harness)
set_source_files_properties(upstream_test.cc PROPERTIES
  COMPILE_DEFINITIONS TENSORD_FIXTURES="${PROJECT_SOURCE_DIR}/tests/format/fixtures")
