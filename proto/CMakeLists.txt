find_program(PROTOC protoc REQUIRED)

set(generated ${PROJECT_BINARY_DIR}/generated)
file(MAKE_DIRECTORY ${generated}/proto)
add_custom_command(
  OUTPUT ${generated}/proto/tensord/v1/tensord.pb.cc ${generated}/proto/tensord/v1/tensord.pb.h
  COMMAND ${PROTOC} -I ${CMAKE_CURRENT_SOURCE_DIR} --cpp_out ${generated}/proto tensord/v1/tensord.proto
  DEPENDS tensord/v1/tensord.proto)

tensord_folder(proto
  SOURCES ${generated}/proto/tensord/v1/tensord.pb.cc address.cc messages.cc
  USES tensord_os tensord_tensor PkgConfig::protobuf)
target_include_directories(tensord_proto SYSTEM PUBLIC ${generated} PRIVATE ${generated}/proto)
