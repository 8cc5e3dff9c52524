tensord_folder(source
  SOURCES catalog.cc file_snapshot.cc file_source.cc mapped_file.cc pager.cc roots.cc
  USES tensord_plan)
# Whatever reads files needs this helper at run time.
add_dependencies(tensord_source tensord-hdf5)
