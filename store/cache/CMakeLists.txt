tensord_folder(cache
  SOURCES build.cc cache.cc census.cc content_index.cc description.cc gpu_memory.cc
          gpu_writer.cc host_writer.cc packing.cc residents.cc segment.cc segment_writer.cc share.cc store.cc stream.cc
  USES tensord_gpu tensord_source
  PRIVATE Boost::headers)
