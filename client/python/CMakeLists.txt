find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module
  ${SKBUILD_SABI_COMPONENT})
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_DIR OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

# STABLE_ABI takes effect in a wheel for Python 3.12 or later.
nanobind_add_module(tensord_python STABLE_ABI NB_DOMAIN tensord NB_SUPPRESS_WARNINGS
  native/call.cc
  native/framework.cc
  native/module.cc)
tensord_headers(tensord_python)
target_include_directories(tensord_python SYSTEM PRIVATE ${DLPACK_INCLUDE_DIR})
target_compile_definitions(tensord_python PRIVATE TENSORD_VERSION="${PROJECT_VERSION}")
target_link_libraries(tensord_python PRIVATE tensord_client)
# A process may hold other copies of fmt and protobuf, such as PyTorch's. Export nothing of ours.
target_link_options(tensord_python PRIVATE -Wl,--exclude-libs,ALL)
add_dependencies(tensord_python tensord tensorctl tensord-hdf5 tensord-keeper)

# With links to the sources beside the module, PYTHONPATH=build/python finds the package.
set(package ${PROJECT_BINARY_DIR}/python/tensord)
set_target_properties(tensord_python PROPERTIES
  OUTPUT_NAME _native LIBRARY_OUTPUT_DIRECTORY ${package})
file(MAKE_DIRECTORY ${package})
file(GLOB sources CONFIGURE_DEPENDS tensord/*.py tensord/*.pyi tensord/py.typed)
foreach(source IN LISTS sources)
  cmake_path(GET source FILENAME name)
  file(CREATE_LINK ${source} ${package}/${name} SYMBOLIC)
endforeach()

# In a wheel the programs lie beside the module, where each finds tensord-hdf5.
if(SKBUILD)
  install(TARGETS tensord_python tensord tensorctl tensord-hdf5 tensord-keeper
    DESTINATION tensord COMPONENT python)
  foreach(program tensord tensorctl tensord-keeper)
    install(PROGRAMS launcher.py RENAME ${program}
      DESTINATION ${SKBUILD_SCRIPTS_DIR} COMPONENT python)
  endforeach()
endif()
