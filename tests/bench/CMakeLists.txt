add_compile_options(-O3)

add_executable(tensord-demo demo.cc)
target_link_libraries(tensord-demo PRIVATE harness)
