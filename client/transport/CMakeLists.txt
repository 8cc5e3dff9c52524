tensord_folder(transport
  SOURCES embedded.cc grpc.cc local.cc
  USES tensord_service
  PRIVATE PkgConfig::grpc)
