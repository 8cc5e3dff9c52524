add_executable(tensord-soak chores.cc soak.cc)
target_link_libraries(tensord-soak PRIVATE grid)
target_compile_definitions(tensord-soak PRIVATE
  FAULTY_FS="${PROJECT_BINARY_DIR}/tests/faulty_fs"
  TENSORD_FIXTURES="${PROJECT_SOURCE_DIR}/tests/format/fixtures")
add_dependencies(tensord-soak faulty_fs)
add_test(NAME soak COMMAND tensord-soak 10 1)
set_tests_properties(soak PROPERTIES TIMEOUT 300)
