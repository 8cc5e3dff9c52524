tensord_folder(socket
  SOURCES socket_file.cc systemd.cc
  USES tensord_proto)
