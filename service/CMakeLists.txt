tensord_folder(service
  SOURCES checkpoint_calls.cc clients.cc daemon_calls.cc service.cc tensor_calls.cc
  USES tensord_cache tensord_proto)
