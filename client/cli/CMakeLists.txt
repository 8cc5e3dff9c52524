add_executable(tensorctl
  arguments.cc
  commands.cc
  get.cc
  inspect.cc
  main.cc
  manage.cc
  output.cc
  output_file.cc
  transfer.cc)
tensord_headers(tensorctl)
target_compile_definitions(tensorctl PRIVATE TENSORD_VERSION="${PROJECT_VERSION}")
target_link_libraries(tensorctl PRIVATE
  tensord_client CLI11::CLI11 nlohmann_json::nlohmann_json OpenSSL::Crypto)
# It runs once, and takes long to optimise.
set_source_files_properties(arguments.cc PROPERTIES COMPILE_OPTIONS -O0)
