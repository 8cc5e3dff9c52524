// What is the same for every gRPC call. It checks the caller's token, passes the request to the
// service as bytes, and turns an error into a status.
#pragma once

#include <grpcpp/server_context.h>
#include <grpcpp/support/byte_buffer.h>

#include <atomic>

#include "server/credentials.h"
#include "service/service.h"

namespace tensord {

class GrpcCalls {
 public:
  GrpcCalls(const Credentials& credentials, Service& service)
      : credentials_(credentials), service_(service) {}

  Service& service() const { return service_; }
  void set_ready(bool is_ready) { is_ready_ = is_ready; }

  /// Runs a call on this thread.
  grpc::Status answer(Method method, grpc::ServerContext& context, const grpc::ByteBuffer& request,
                      Exchange& exchange);

 private:
  const Credentials& credentials_;
  Service& service_;
  std::atomic<bool> is_ready_ = false;
};

/// The status of a call that has failed, for which it adds a trailer to `context`.
grpc::Status status_of(const Error& error, grpc::ServerContext& context);

/// It points to the reply's data, and keeps that alive.
grpc::ByteBuffer message_of(Reply reply);

}  // namespace tensord
