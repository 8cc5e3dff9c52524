include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/tensord)

install(TARGETS tensord tensorctl tensord-keeper)
install(DIRECTORY deploy/monitoring DESTINATION ${CMAKE_INSTALL_DATADIR}/tensord)
install(TARGETS tensord_shared EXPORT tensord)
install(DIRECTORY include/tensord TYPE INCLUDE)
install(DIRECTORY proto/tensord DESTINATION ${CMAKE_INSTALL_DATADIR}/tensord/proto)

# The public headers need nothing else, so the exported target is the whole config.
install(EXPORT tensord NAMESPACE tensord:: FILE tensordConfig.cmake DESTINATION ${package_dir})
write_basic_package_version_file(tensordConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/tensordConfigVersion.cmake DESTINATION ${package_dir})

foreach(program tensord tensorctl tensord-keeper)
  set(page ${PROJECT_BINARY_DIR}/man/${program}.1)
  configure_file(deploy/man/${program}.1 ${page} @ONLY)
  file(ARCHIVE_CREATE OUTPUT ${page}.gz PATHS ${page} FORMAT raw COMPRESSION GZip
       COMPRESSION_LEVEL 9)
  install(FILES ${page}.gz DESTINATION ${CMAKE_INSTALL_MANDIR}/man1)
endforeach()
foreach(program tensord tensorctl)
  install(FILES deploy/completion/tensord.bash RENAME ${program}
          DESTINATION ${CMAKE_INSTALL_DATADIR}/bash-completion/completions)
endforeach()
