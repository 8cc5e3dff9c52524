#include "server/grpc_server.h"

#include <fcntl.h>
#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/grpcpp.h>
#include <grpcpp/support/method_handler.h>
#include <sys/socket.h>

#include "server/acceptor.h"
#include "server/grpc_opens.h"
#include "store/base/fail.h"
#include "store/base/wait.h"

namespace tensord {
namespace {

using Writer = grpc::ServerWriter<grpc::ByteBuffer>;

class GrpcExchange final : public Exchange {
 public:
  GrpcExchange(grpc::ServerContext& context, Writer& writer) : context_(context), writer_(writer) {}

  void poll() override {
    // IsCancelled() polls the network, which is too slow to do every time that this is called.
    const auto now = std::chrono::steady_clock::now();
    if (now - asked_ < kPollInterval) return;
    asked_ = now;
    if (has_gone()) fail(ErrorCode::cancelled, "the caller has gone");
  }

  bool has_gone() const override { return context_.IsCancelled(); }

  void send(Reply reply) override {
    const bool is_last = reply.is_last;
    const grpc::ByteBuffer message = message_of(std::move(reply));
    if (is_last) return writer_.WriteLast(message, {});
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
  FrontEnd(const Credentials& credentials, tensord::Service& service)
      : calls(credentials, service) {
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
        GrpcExchange exchange(*context, *writer);
        return self->calls.answer(method, *context, *request, exchange);
      };
      AddMethod(new grpc::internal::RpcServiceMethod(paths_[i].c_str(),
                                                     grpc::internal::RpcMethod::SERVER_STREAMING,
                                                     new Handler(handle, this)));
    }
    MarkMethodRaw(kOpen);
  }

  void listen_for_open(grpc::ServerContext& context, grpc::ByteBuffer& request,
                       GrpcOpens::Writer& writer, grpc::ServerCompletionQueue& queue, void* tag) {
    RequestAsyncServerStreaming(kOpen, &context, &request, &writer, &queue, &queue, tag);
  }

  GrpcCalls calls;

 private:
  static constexpr int kOpen = static_cast<int>(Method::open);

  std::array<std::string, kMethodNames.size()> paths_;
};

/// The reservations of the sockets that gRPC has been given. It closes them without a word.
class Connections {
 public:
  void add(int socket, Reservation reservation) {
    const std::lock_guard lock(mutex_);
    by_number_.insert_or_assign(socket, std::pair(cookie_of(socket), std::move(reservation)));
  }

  Amount forget_closed() {
    Amount freed;
    const std::lock_guard lock(mutex_);
    std::erase_if(by_number_, [&](const auto& item) {
      const auto& [cookie, reservation] = item.second;
      const bool is_closed = cookie_of(item.first) != cookie;
      if (is_closed) freed += reservation.amount();
      return is_closed;
    });
    return freed;
  }

 private:
  /// Unlike its number, a socket's cookie is never used again.
  static std::uint64_t cookie_of(int socket) {
    std::uint64_t cookie = 0;
    socklen_t size = sizeof(cookie);
    return getsockopt(socket, SOL_SOCKET, SO_COOKIE, &cookie, &size) == 0 ? cookie : 0;
  }

  std::mutex mutex_;
  std::map<int, std::pair<std::uint64_t, Reservation>> by_number_;
  const std::shared_ptr<void> reclaimer_ =
      ledger().add({Expense::connections, [this](Amount wanted, bool /*is_trial*/) {
                      return wanted.descriptors > 0 ? forget_closed() : Amount{};
                    }});
};

std::shared_ptr<grpc::ServerCredentials> tls_of(const Config& config,
                                                const Credentials& credentials) {
  if (config.tls_cert.empty()) return grpc::InsecureServerCredentials();
  const bool checks_clients = !config.tls_client_ca.empty();
  grpc::experimental::TlsServerCredentialsOptions options(
      std::make_shared<grpc::experimental::FileWatcherCertificateProvider>(
          credentials.identity_path(), credentials.identity_path(),
          checks_clients ? credentials.client_ca_path() : "", /*refresh_interval_sec=*/1));
  options.watch_identity_key_cert_pairs();
  if (checks_clients) {
    options.watch_root_certs();
    options.set_cert_request_type(GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
  }
  return grpc::experimental::TlsServerCredentials(options);
}

}  // namespace

struct GrpcServer::State {
  // gRPC is handed its connections, because it would accept past any limit, and would stop for good
  // on finding no descriptor left.
  void start(grpc::ServerBuilder& builder, const boost::asio::any_io_executor& executor,
             const std::string& address, std::shared_ptr<grpc::ServerCredentials> credentials) {
    std::vector<Fd> listeners = listen_on(address);
    inlet = builder.experimental().AddExternalConnectionAcceptor(
        grpc::ServerBuilder::experimental_type::ExternalConnectionType::FROM_FD,
        std::move(credentials));
    server = builder.BuildAndStart();
    if (!server) fail(ErrorCode::unavailable, "gRPC cannot start");
    for (Fd& listener : listeners) {
      const auto admit = [this, from = listener.get()](Fd& socket, Reservation reservation) {
        if (fcntl(socket.get(), F_SETFL, O_NONBLOCK) != 0) fail_system("cannot use the socket");
        connections.add(socket.get(), std::move(reservation));
        grpc::experimental::ExternalConnectionAcceptor::NewConnectionParameters connection;
        connection.listener_fd = from;
        connection.fd = socket.release();
        inlet->HandleNewConnection(&connection);
      };
      acceptors.emplace_back(executor, std::move(listener), admit, nullptr);
    }
    server->GetHealthCheckService()->SetServingStatus("tensord.v1.Tensord", false);
    server->GetHealthCheckService()->SetServingStatus(false);
  }

  std::unique_ptr<FrontEnd> front_end;
  std::unique_ptr<grpc::Server> server;
  std::optional<GrpcOpens> opens;
  std::unique_ptr<grpc::experimental::ExternalConnectionAcceptor> inlet;
  Connections connections;
  std::list<Acceptor> acceptors;
};

GrpcServer::GrpcServer(const boost::asio::any_io_executor& executor, const Config& config,
                       const Credentials& credentials, Service& service)
    : state_(std::make_unique<State>()) {
  grpc::EnableDefaultHealthCheckService(true);
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  state_->front_end = std::make_unique<FrontEnd>(credentials, service);
  grpc::ServerBuilder builder;
  builder.RegisterService(state_->front_end.get());
  builder.SetMaxReceiveMessageSize(kMaxRequestBytes);
  // A call has a thread, and a few more wait for calls.
  constexpr int kPollers = 4;
  builder.SetSyncServerOption(grpc::ServerBuilder::MAX_POLLERS, kPollers);
  // gRPC receives a request whole before the ledger hears of it. Past this, it drops some.
  const std::uint64_t receiving_bytes =
      std::max(MemoryGauge().read().total / 16, 2 * kMaxRequestBytes);
  builder.SetResourceQuota(grpc::ResourceQuota()
                               .Resize(receiving_bytes)
                               .SetMaxThreads(static_cast<int>(config.max_connections) + kPollers));
  // Pings end the holds of a host that has vanished, and let clients notice a dead link.
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, 60'000);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, 1000);
  builder.AddChannelArgument(GRPC_ARG_MAX_CONNECTION_IDLE_MS, 300'000);
  auto queue = builder.AddCompletionQueue(/*is_frequently_polled=*/false);
  state_->start(builder, executor, config.listen, tls_of(config, credentials));
  FrontEnd& front_end = *state_->front_end;
  state_->opens.emplace(std::move(queue), std::bind_front(&FrontEnd::listen_for_open, &front_end),
                        front_end.calls, config.max_connections);
}

GrpcServer::GrpcServer(const boost::asio::any_io_executor& executor, const std::string& address)
    : state_(std::make_unique<State>()) {
  grpc::EnableDefaultHealthCheckService(true);
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  grpc::ServerBuilder builder;
  state_->start(builder, executor, address, grpc::InsecureServerCredentials());
}

GrpcServer::~GrpcServer() { state_->server->Shutdown(std::chrono::system_clock::now()); }

void GrpcServer::tidy() { state_->connections.forget_closed(); }

void GrpcServer::set_ready(bool is_ready) {
  if (state_->front_end) state_->front_end->calls.set_ready(is_ready);
  state_->server->GetHealthCheckService()->SetServingStatus(is_ready);
}

}  // namespace tensord
