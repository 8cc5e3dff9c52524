add_subdirectory(${PROJECT_SOURCE_DIR}/client/examples encoder)

if(TENSORD_SANITIZE)
  set(flags -fsanitize=${TENSORD_SANITIZE})
endif()
add_test(NAME example COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/run ${PROJECT_BINARY_DIR}
  -G ${CMAKE_GENERATOR} -DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER}
  -DCMAKE_CXX_FLAGS=${flags})
set_tests_properties(example PROPERTIES TIMEOUT 600)
