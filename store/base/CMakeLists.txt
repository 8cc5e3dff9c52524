pkg_check_modules(xxhash REQUIRED IMPORTED_TARGET libxxhash)

tensord_folder(base
  SOURCES digest.cc fail.cc parallel.cc suggest.cc text.cc unique_id.cc wait.cc
  USES fmt::fmt Threads::Threads
  PRIVATE PkgConfig::xxhash simdjson::simdjson)
target_include_directories(tensord_base PUBLIC ${PROJECT_SOURCE_DIR}/include)
