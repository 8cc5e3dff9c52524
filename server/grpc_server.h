#pragma once

#include <boost/asio/any_io_executor.hpp>
#include <memory>
#include <string>

#include "server/credentials.h"
#include "service/service.h"

namespace tensord {

/// A gRPC port, with health checks that say "not serving" until set_ready.
class GrpcServer {
 public:
  /// Serves every call of the service on the address of --listen, with reflection.
  GrpcServer(const boost::asio::any_io_executor& executor, const Config& config,
             const Credentials& credentials, Service& service);

  /// Health checks alone, in plain text, for probes that can bring neither TLS nor a token.
  GrpcServer(const boost::asio::any_io_executor& executor, const std::string& address);

  /// Cancels the calls under way, and waits for them to end.
  ~GrpcServer();

  void set_ready(bool is_ready);

  /// Takes the connections that have closed out of the ledger.
  void tidy();

 private:
  struct State;

  std::unique_ptr<State> state_;
};

}  // namespace tensord
