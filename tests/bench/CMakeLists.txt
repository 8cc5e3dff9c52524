add_compile_options(-O3)

add_executable(tensord-demo demo.cc)
target_link_libraries(tensord-demo PRIVATE harness)

add_executable(tensord-bench probes.cc worker.cc)
target_link_libraries(tensord-bench PRIVATE harness)

add_executable(tensord-crowd crowd.cc)
target_link_libraries(tensord-crowd PRIVATE harness)

add_library(bench_pages MODULE pages.cc)
target_link_libraries(bench_pages PRIVATE tensord_os tensord_tensor)
