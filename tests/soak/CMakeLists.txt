add_executable(tensord-soak soak.cc)
target_link_libraries(tensord-soak PRIVATE harness)
add_test(NAME soak COMMAND tensord-soak 10 1)
set_tests_properties(soak PROPERTIES TIMEOUT 300)
