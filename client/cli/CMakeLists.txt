add_executable(tensorctl
  arguments.cc
  commands.cc
  get.cc
  inspect.cc
  main.cc
  manage.cc
  output.cc
  output_file.cc
  run.cc
  transfer.cc)
tensord_headers(tensorctl)
target_compile_definitions(tensorctl PRIVATE TENSORD_VERSION="${PROJECT_VERSION}")
target_link_libraries(tensorctl PRIVATE
  tensord_client CLI11::CLI11 nlohmann_json::nlohmann_json OpenSSL::Crypto)
# "tensorctl run" starts the daemon that is beside it, and puts this folder on Python's path.
set(site_script ${PROJECT_SOURCE_DIR}/client/python/tensord/_site/sitecustomize.py)
configure_file(${site_script} ${PROJECT_BINARY_DIR}/share/tensord/site/sitecustomize.py COPYONLY)
if(NOT SKBUILD)
  install(FILES ${site_script} DESTINATION share/tensord/site)
endif()
# It runs once, and takes long to optimise.
set_source_files_properties(arguments.cc PROPERTIES COMPILE_OPTIONS -O0)
