tensord_folder(service
  SOURCES checkpoint_calls.cc clients.cc daemon_calls.cc headers.cc inheritance.cc
          inventory.cc pins.cc service.cc share_call.cc
          tensor_calls.cc
  USES tensord_cache tensord_proto)
