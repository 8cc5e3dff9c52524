option(TENSORD_FUZZ "Build the libFuzzer targets. It needs Clang; tests/fuzz/run sets it up." OFF)
if(NOT TENSORD_FUZZ)
  # Never built: it tells clang-tidy how these files compile.
  file(GLOB sources *.cc)
  add_library(fuzz_sources OBJECT EXCLUDE_FROM_ALL ${sources})
  target_link_libraries(fuzz_sources PRIVATE tensord_service)
  target_compile_definitions(fuzz_sources PRIVATE TENSORD_CHECKPOINT="" TENSORD_FIXTURES="" TENSORD_FORMAT="")
  return()
endif()

add_compile_options(-O1 -fsanitize=fuzzer-no-link)
foreach(library IN ITEMS tensord_format tensord_plan tensord_proto tensord_service)
  target_compile_options(${library} PRIVATE -fsanitize=fuzzer-no-link)
endforeach()
# One Highway target builds quickly, and the tests run all the others.
target_compile_definitions(tensord_tensor PRIVATE HWY_COMPILE_ONLY_STATIC)
add_custom_target(fuzzers)

# tensord_fuzzer(NAME SOURCE...) builds fuzz/NAME, which ./run finds there. Its seeds are the files
# in seeds/NAME if there is such a folder, else the formats' fixtures.
function(tensord_fuzzer name)
  add_executable(${name}_fuzzer ${ARGN})
  target_link_libraries(${name}_fuzzer PRIVATE tensord_tensor -fsanitize=fuzzer)
  set_target_properties(${name}_fuzzer PROPERTIES
    OUTPUT_NAME ${name} RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/fuzz)
  add_dependencies(fuzzers ${name}_fuzzer)
endfunction()

add_library(fuzz_reader STATIC
  read_all.cc
  ../format/checkpoint.cc)
target_link_libraries(fuzz_reader PUBLIC tensord_plan)
target_compile_definitions(fuzz_reader PRIVATE
  TENSORD_FIXTURES="${PROJECT_SOURCE_DIR}/tests/format/fixtures")

# One for each line of the table of formats. "pytorch" is the legacy stream, and so the pickle
# reader; "zip" has deflate and all that an archive can hold; "tar" also has whole folders of
# quantised models, with their config.json, and pipelines.
foreach(format IN ITEMS distributed gguf npy onnx pytorch safetensors "shard index" tar zip)
  string(REPLACE " " "_" name ${format})
  tensord_fuzzer(${name} format_fuzzer.cc)
  target_compile_definitions(${name}_fuzzer PRIVATE TENSORD_FORMAT="${format}")
  target_link_libraries(${name}_fuzzer PRIVATE fuzz_reader)
endforeach()

tensord_fuzzer(hdf5 hdf5_fuzzer.cc)
target_link_libraries(hdf5_fuzzer PRIVATE fuzz_reader)
add_dependencies(fuzzers tensord-hdf5)

tensord_fuzzer(local local_fuzzer.cc ${PROJECT_SOURCE_DIR}/server/local_connection.cc)
target_link_libraries(local_fuzzer PRIVATE tensord_service)
target_compile_definitions(local_fuzzer PRIVATE
  TENSORD_CHECKPOINT="${PROJECT_SOURCE_DIR}/tests/format/fixtures/plain.safetensors")
