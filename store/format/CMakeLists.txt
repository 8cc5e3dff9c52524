add_library(tensord_format STATIC
  folder.cc
  foreign.cc
  format.cc
  gather.cc
  index.cc
  safetensors.cc
  shard_index.cc
  suggest.cc)
target_link_libraries(tensord_format PUBLIC tensord_tensor PRIVATE Boost::headers simdjson::simdjson)
