tensord_folder(source
  SOURCES catalog.cc depth.cc file_snapshot.cc file_source.cc forecast.cc hub.cc mapped_file.cc
          members.cc page_cache.cc paths.cc reading.cc roots.cc staging.cc supply.cc uncached.cc
          upload.cc
  USES tensord_plan)
# Whatever reads files needs this helper at run time.
add_dependencies(tensord_source tensord-hdf5)
