// The gRPC front end. It checks a caller's token, passes the request to the service as bytes, and
// turns errors into statuses.
#include "server/grpc_server.h"

#include <google/protobuf/io/coded_stream.h>
#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/grpcpp.h>
#include <grpcpp/support/method_handler.h>
#include <openssl/crypto.h>

#include "proto/address.h"
#include "store/base/fail.h"
#include "store/base/text.h"
#include "store/base/wait.h"

namespace tensord {
namespace {

using Writer = grpc::ServerWriter<grpc::ByteBuffer>;

grpc::StatusCode status_code(ErrorCode code) {
  switch (code) {
    case ErrorCode::invalid_argument: return grpc::INVALID_ARGUMENT;
    case ErrorCode::out_of_range: return grpc::OUT_OF_RANGE;
    case ErrorCode::checkpoint_not_found:
    case ErrorCode::tensor_not_found: return grpc::NOT_FOUND;
    case ErrorCode::bad_checkpoint:
    case ErrorCode::io: return grpc::DATA_LOSS;
    case ErrorCode::unsupported: return grpc::UNIMPLEMENTED;
    case ErrorCode::changed: return grpc::ABORTED;
    case ErrorCode::permission_denied: return grpc::PERMISSION_DENIED;
    case ErrorCode::unauthenticated: return grpc::UNAUTHENTICATED;
    case ErrorCode::out_of_memory:
    case ErrorCode::limit: return grpc::RESOURCE_EXHAUSTED;
    case ErrorCode::unavailable: return grpc::UNAVAILABLE;
    case ErrorCode::deadline_exceeded: return grpc::DEADLINE_EXCEEDED;
    case ErrorCode::cancelled: return grpc::CANCELLED;
    case ErrorCode::internal: break;
  }
  return grpc::INTERNAL;
}

class GrpcExchange final : public Exchange {
 public:
  GrpcExchange(grpc::ServerContext& context, Writer& writer) : context_(context), writer_(writer) {}

  void poll() override {
    // IsCancelled() polls the network, which is too slow to do every time that this is called.
    const auto now = std::chrono::steady_clock::now();
    if (now - asked_ < kPollInterval) return;
    asked_ = now;
    if (context_.IsCancelled()) fail(ErrorCode::cancelled, "the caller has gone");
  }

  // The `data` field is written by hand, so that gRPC sends the tensor's bytes from where they lie,
  // without a copy. On the wire the reply is ordinary protobuf.
  void send(Reply reply) override {
    std::vector<grpc::Slice> slices;
    if (const Bytes data = reply.data.bytes; !data.empty()) {
      std::array<std::uint8_t, 8> key{kDataTag};
      const std::uint8_t* end =
          google::protobuf::io::CodedOutputStream::WriteVarint32ToArray(data.size(), &key[1]);
      slices.emplace_back(key.data(), end - key.data());
      slices.emplace_back(
          const_cast<std::byte*>(data.data()), data.size(),
          [](void* owner) { delete static_cast<OwnedBytes*>(owner); },
          new OwnedBytes(std::move(reply.data)));
    }
    slices.emplace_back(reply.message);
    const grpc::ByteBuffer message(slices.data(), slices.size());
    if (reply.is_last) return writer_.WriteLast(message, {});
    if (!writer_.Write(message)) fail(ErrorCode::cancelled, "the caller has gone");
  }

 private:
  grpc::ServerContext& context_;
  Writer& writer_;
  std::chrono::steady_clock::time_point asked_ = std::chrono::steady_clock::now();
};

/// Hands every method to the service as bytes. On the wire, a unary reply is a stream of one.
class FrontEnd final : public grpc::Service {
 public:
  FrontEnd(const Config& config, tensord::Service& service)
      : service_(service),
        token_(config.token_file.empty() ? "" : read_token(config.token_file)),
        admin_token_(config.admin_token_file.empty() ? "" : read_token(config.admin_token_file)) {
    // These internal classes are what gRPC's generated code uses. Its public ways to serve raw
    // bytes are all asynchronous, so they would need a thread pool of our own and a hand-over for
    // each reply, and its public synchronous way copies every tensor into a message.
    using Handler =
        grpc::internal::ServerStreamingHandler<FrontEnd, grpc::ByteBuffer, grpc::ByteBuffer>;
    for (std::size_t i = 0; i < paths_.size(); ++i) {
      const auto method = static_cast<Method>(i);
      paths_[i] = grpc_path(method);
      const auto handle = [method](FrontEnd* self, grpc::ServerContext* context,
                                   const grpc::ByteBuffer* request, Writer* writer) {
        return self->handle(method, *context, *request, *writer);
      };
      AddMethod(new grpc::internal::RpcServiceMethod(paths_[i].c_str(),
                                                     grpc::internal::RpcMethod::SERVER_STREAMING,
                                                     new Handler(handle, this)));
    }
  }

  std::atomic<bool> is_ready = false;

 private:
  static bool brings(const grpc::ServerContext& context, const std::string& token) {
    const auto header = context.client_metadata().find("authorization");
    if (token.empty() || header == context.client_metadata().end()) return false;
    const std::string_view value(header->second.data(), header->second.size());
    constexpr std::string_view kScheme = "bearer ";
    return value.size() == kScheme.size() + token.size() &&
           lower_case(value.substr(0, kScheme.size())) == kScheme &&
           CRYPTO_memcmp(&value[kScheme.size()], token.data(), token.size()) == 0;
  }

  grpc::Status handle(Method method, grpc::ServerContext& context, const grpc::ByteBuffer& request,
                      Writer& writer) {
    try {
      const Clients::Visit visit(service_.clients(), 0, context.peer(), "grpc");
      const bool is_admin = brings(context, admin_token_);
      const Caller caller{visit.id(), "grpc", is_admin, /*shares_memory=*/false};
      if (!is_admin && !token_.empty() && !brings(context, token_)) {
        service_.refuse(
            method, caller,
            {ErrorCode::unauthenticated,
             "the token is missing or wrong. Bring the one in the daemon's --token-file."});
      }
      if (!is_ready) return {grpc::UNAVAILABLE, "the daemon is starting"};
      grpc::Slice bytes;
      if (!request.DumpToSingleSlice(&bytes).ok()) {
        fail(ErrorCode::invalid_argument, "the request cannot be read");
      }
      GrpcExchange exchange(context, writer);
      service_.call(method, {reinterpret_cast<const char*>(bytes.begin()), bytes.size()}, caller,
                    exchange);
      return grpc::Status::OK;
    } catch (const Error& error) {
      constexpr std::size_t kMaxMessageBytes = 2500;  // Escaped, it must fit 8 KiB of trailers.
      context.AddTrailingMetadata(kErrorTrailer, std::string(to_string(error.code())));
      return {status_code(error.code()),
              as_utf8(std::string_view(error.what()).substr(0, kMaxMessageBytes))};
    }
  }

  tensord::Service& service_;
  const std::string token_;
  const std::string admin_token_;
  std::array<std::string, kMethodNames.size()> paths_;
};

std::shared_ptr<grpc::ServerCredentials> credentials(const Config& config) {
  if (config.tls_cert.empty()) return grpc::InsecureServerCredentials();
  grpc::SslServerCredentialsOptions options;
  options.pem_key_cert_pairs.push_back({read_file(config.tls_key), read_file(config.tls_cert)});
  if (!config.tls_client_ca.empty()) {
    options.pem_root_certs = read_file(config.tls_client_ca);
    options.client_certificate_request = GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY;
  }
  return grpc::SslServerCredentials(options);
}

}  // namespace

struct GrpcServer::State {
  void start(grpc::ServerBuilder& builder, const std::string& address,
             std::shared_ptr<grpc::ServerCredentials> credentials) {
    // By default a second daemon would share the port without a word.
    builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
    int port = 0;
    builder.AddListeningPort(address, std::move(credentials), &port);
    server = builder.BuildAndStart();
    if (!server || port == 0) {
      fail(ErrorCode::unavailable,
           "cannot listen on {}: the port is in use, the address is not this host's, or the "
           "certificate and key are not a pair in PEM",
           quote(address));
    }
    server->GetHealthCheckService()->SetServingStatus("tensord.v1.Tensord", false);
    server->GetHealthCheckService()->SetServingStatus(false);
  }

  std::unique_ptr<FrontEnd> front_end;
  std::unique_ptr<grpc::Server> server;
};

GrpcServer::GrpcServer(const Config& config, Service& service) : state_(std::make_unique<State>()) {
  grpc::EnableDefaultHealthCheckService(true);
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  state_->front_end = std::make_unique<FrontEnd>(config, service);
  grpc::ServerBuilder builder;
  builder.RegisterService(state_->front_end.get());
  builder.SetMaxReceiveMessageSize(kMaxRequestBytes);
  // A call has a thread, and a few more wait for calls.
  constexpr int kPollers = 4;
  builder.SetSyncServerOption(grpc::ServerBuilder::MAX_POLLERS, kPollers);
  builder.SetResourceQuota(
      grpc::ResourceQuota().SetMaxThreads(static_cast<int>(config.max_connections) + kPollers));
  // Pings end the holds of a host that has vanished, and let clients notice a dead link.
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, 60'000);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, 1000);
  builder.AddChannelArgument(GRPC_ARG_MAX_CONNECTION_IDLE_MS, 300'000);
  state_->start(builder, config.listen, credentials(config));
}

GrpcServer::GrpcServer(const std::string& address) : state_(std::make_unique<State>()) {
  grpc::EnableDefaultHealthCheckService(true);
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  grpc::ServerBuilder builder;
  state_->start(builder, address, grpc::InsecureServerCredentials());
}

GrpcServer::~GrpcServer() { state_->server->Shutdown(std::chrono::system_clock::now()); }

void GrpcServer::set_ready(bool is_ready) {
  if (state_->front_end) state_->front_end->is_ready = is_ready;
  state_->server->GetHealthCheckService()->SetServingStatus(is_ready);
}

}  // namespace tensord
