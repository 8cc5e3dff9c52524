# The .deb: all that "cmake --install" gives, and what makes a system service of it.

function(install_for_system file destination)
  install(FILES ${file} DESTINATION ${destination} ${ARGN} COMPONENT system EXCLUDE_FROM_ALL)
endfunction()

install_for_system(deploy/systemd/tensord.service /lib/systemd/system)
install_for_system(deploy/systemd/sysusers.conf lib/sysusers.d RENAME tensord.conf)
install_for_system(deploy/systemd/tensord.toml /etc/tensord)
install_for_system(LICENSE ${CMAKE_INSTALL_DOCDIR} RENAME copyright)
install(DIRECTORY DESTINATION /var/lib/tensord COMPONENT system EXCLUDE_FROM_ALL)

set(CPACK_GENERATOR DEB)
set(CPACK_VERBATIM_VARIABLES ON)
set(CPACK_STRIP_FILES ON)
set(CPACK_INSTALL_DEFAULT_DIRECTORY_PERMISSIONS
  OWNER_READ OWNER_WRITE OWNER_EXECUTE GROUP_READ GROUP_EXECUTE WORLD_READ WORLD_EXECUTE)
set(CPACK_DEB_COMPONENT_INSTALL ON)
set(CPACK_COMPONENTS_ALL Unspecified system)
set(CPACK_COMPONENTS_GROUPING ALL_COMPONENTS_IN_ONE)

set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_COMPRESSION_TYPE xz)
set(CPACK_DEBIAN_PACKAGE_MAINTAINER "The tensord authors")
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_DESCRIPTION [[
The daemon decodes each tensor once, and gives all workers the same immutable
shared memory. This package also has tensorctl, the C++ client library with
its headers, and the protocol's definition.]])
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS ON)
# The first is preferred so that a container does not get all of systemd.
set(CPACK_DEBIAN_PACKAGE_DEPENDS "systemd-standalone-sysusers | systemd-sysusers")
set(CPACK_DEBIAN_PACKAGE_CONTROL_EXTRA conffiles postinst postrm prerm triggers)
list(TRANSFORM CPACK_DEBIAN_PACKAGE_CONTROL_EXTRA PREPEND ${PROJECT_SOURCE_DIR}/deploy/debian/)
set(CPACK_DEBIAN_PACKAGE_CONTROL_STRICT_PERMISSION ON)

include(CPack)
