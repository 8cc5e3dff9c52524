# tensord_folder(NAME SOURCES file... [USES library...] [PRIVATE library...])
#
# Makes the current folder the static library tensord_NAME. Its code can include its own headers and
# those of the folders that it USES, and no others: the include path is not the project's root, but a
# tree of links to just these headers. So an include against the order of the folders does not compile.
function(tensord_folder name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;USES;PRIVATE")
  add_library(tensord_${name} STATIC ${arg_SOURCES})
  target_link_libraries(tensord_${name} PUBLIC ${arg_USES} PRIVATE ${arg_PRIVATE})
  tensord_headers(tensord_${name})
endfunction()

# Lets TARGET, and what links it, include the headers that lie beside its sources.
function(tensord_headers target)
  set(tree ${PROJECT_BINARY_DIR}/headers/${target})
  file(REMOVE_RECURSE ${tree})
  get_target_property(patterns ${target} SOURCES)
  list(FILTER patterns EXCLUDE REGEX "^/")  # Generated files have absolute paths.
  list(TRANSFORM patterns REPLACE "[^/]+$" "*.h")
  list(REMOVE_DUPLICATES patterns)
  file(GLOB headers CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} ${patterns})
  foreach(header IN LISTS headers)
    cmake_path(GET header PARENT_PATH folder)
    file(MAKE_DIRECTORY ${tree}/${folder})
    file(CREATE_LINK ${PROJECT_SOURCE_DIR}/${header} ${tree}/${header} SYMBOLIC)
  endforeach()
  target_include_directories(${target} PUBLIC ${tree})
endfunction()
