// The transport of "grpc://" and "grpcs://". It uses gRPC's generic stub on raw bytes, so that
// tensor data is not copied into protobuf messages.
#include <google/protobuf/io/coded_stream.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/grpcpp.h>
#include <grpcpp/support/proto_buffer_reader.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <mutex>

#include "client/transport/transport.h"
#include "proto/address.h"
#include "store/base/fail.h"
#include "store/base/text.h"
#include "store/base/wait.h"

namespace tensord {
namespace {

/// The process that started gRPC. In its forked children any use of gRPC hangs, even freeing it.
std::atomic<pid_t> grpc_process = 0;

void claim_grpc() {
  pid_t first = 0;
  if (grpc_process.compare_exchange_strong(first, getpid()) || first == getpid()) return;
  fail(ErrorCode::unsupported,
       "gRPC cannot be used in a process that was forked after its parent used gRPC. Start "
       "workers with spawn, connect only after the fork, or use a local daemon with --upstream.");
}

/// Hands a reply to `on_reply`. The data field, which the daemon puts first, is not copied: the
/// payload points into gRPC's own buffers.
void deliver(grpc::ByteBuffer& reply, const OnReply& on_reply) {
  const auto require = [](bool is_read) {
    if (!is_read) fail(ErrorCode::internal, "a reply cannot be read");
  };
  grpc::ProtoBufferReader reader(&reply);
  google::protobuf::io::CodedInputStream input(&reader);
  int left = 0;
  if (input.ExpectTag(kDataTag)) require(input.ReadVarintSizeAsInt(&left));
  std::vector<Bytes> data;
  for (int size = 0; left > 0; left -= size) {
    const void* start = nullptr;
    require(input.GetDirectBufferPointer(&start, &size));
    size = std::min(size, left);
    data.emplace_back(static_cast<const std::byte*>(start), size);
    input.Skip(size);
  }
  std::string message;
  require(input.ReadString(&message, static_cast<int>(reply.Length()) - input.CurrentPosition()));
  on_reply(message, {data});
}

/// Keeps one slice of each of the latest replies, which is about 2 MiB in all.
///
/// gRPC receives into blocks of 64 KiB from malloc, and frees several MiB of them at a time. That
/// leaves the top of the heap empty, so malloc returns it to the kernel and faults it in again for
/// the next replies, which doubles the cost of receiving. While a few of the blocks stay in use,
/// those between them are reused instead.
class RecentSlices {
 public:
  void keep_one_of(const grpc::ByteBuffer& reply) {
    std::vector<grpc::Slice> slices;
    if (!reply.Dump(&slices).ok() || slices.empty()) return;
    const std::lock_guard lock(mutex_);
    slices_[count_++ % slices_.size()] = slices[slices.size() / 2];
  }

 private:
  std::mutex mutex_;
  std::array<grpc::Slice, 32> slices_;
  std::size_t count_ = 0;
};

/// One call, driven from the calling thread. Destroying it cancels it.
class Stream {
 public:
  Stream(const std::shared_ptr<grpc::Channel>& channel, Method method, const std::string& request,
         const std::string& token) {
    if (!token.empty()) context_.AddMetadata("authorization", "Bearer " + token);
    context_.set_initial_metadata_corked(true);
    call_ = grpc::GenericStub(channel).PrepareCall(&context_, grpc_path(method), &queue_);
    call_->StartCall(nullptr);
    const grpc::Slice slice(request);
    call_->WriteLast(grpc::ByteBuffer(&slice, 1), {}, &queue_);
  }

  ~Stream() {
    if (!is_finished_) context_.TryCancel();
    queue_.Shutdown();
    void* tag = nullptr;
    for (bool ok = false; queue_.Next(&tag, &ok);) continue;
  }

  /// Delivers the next reply, or returns false if there is none.
  bool read(const Poll& poll, const OnReply& on_reply, RecentSlices& recent) {
    call_->Read(&reply_, &reply_);
    if (!await(&reply_, poll)) return false;
    deliver(reply_, on_reply);
    recent.keep_one_of(reply_);
    reply_.Clear();
    return true;
  }

  /// For a call that will send nothing more: whether it has ended. It never waits.
  bool has_ended() {
    if (!std::exchange(is_watched_, true)) call_->Read(&reply_, &reply_);
    void* tag = nullptr;
    for (bool ok = false;
         !has_ended_ && queue_.AsyncNext(&tag, &ok, gpr_inf_past(GPR_CLOCK_MONOTONIC)) ==
                            grpc::CompletionQueue::GOT_EVENT;) {
      has_ended_ = tag == &reply_;
    }
    return has_ended_;
  }

  /// Waits for the status, and throws unless it is OK.
  void finish(const Poll& poll, const std::string& endpoint) {
    call_->Finish(&status_, &status_);
    await(&status_, poll);
    is_finished_ = true;
    if (status_.ok()) return;
    const auto& trailers = context_.GetServerTrailingMetadata();
    if (const auto code = trailers.find(kErrorTrailer); code != trailers.end()) {
      throw Error(parse_error_code({code->second.data(), code->second.size()}),
                  status_.error_message());
    }
    const std::string cause = printable(status_.error_message());
    if (status_.error_code() == grpc::RESOURCE_EXHAUSTED) {
      fail(ErrorCode::limit, "{} is at its limit of calls (--max-connections): {}", endpoint,
           cause);
    }
    if (status_.error_code() == grpc::UNIMPLEMENTED) {
      fail(ErrorCode::unsupported, "{} is not tensord, or is an older one", endpoint);
    }
    throw Disconnected(fmt::format("no daemon answers at {}: {}", endpoint, cause));
  }

 private:
  bool await(const void* wanted, const Poll& poll) {
    while (true) {
      poll();
      void* tag = nullptr;
      bool ok = false;
      const auto until = std::chrono::system_clock::now() + kPollInterval;
      if (queue_.AsyncNext(&tag, &ok, until) == grpc::CompletionQueue::GOT_EVENT && tag == wanted) {
        return ok;
      }
    }
  }

  grpc::CompletionQueue queue_;
  grpc::ClientContext context_;
  std::unique_ptr<grpc::GenericClientAsyncReaderWriter> call_;
  grpc::ByteBuffer reply_;
  grpc::Status status_;
  bool is_finished_ = false;
  bool is_watched_ = false;
  bool has_ended_ = false;
};

/// Over gRPC, a hold lasts as long as its call.
class OpenCall final : public Lease {
 public:
  explicit OpenCall(std::unique_ptr<Stream> stream) : stream_(std::move(stream)) {}
  ~OpenCall() override {
    if (grpc_process != getpid()) std::ignore = stream_.release();
  }

  bool has_ended() override { return stream_->has_ended(); }

 private:
  std::unique_ptr<Stream> stream_;
};

std::shared_ptr<grpc::ChannelCredentials> credentials(bool uses_tls,
                                                      const ConnectOptions& options) {
  if (!uses_tls) return grpc::InsecureChannelCredentials();
  if (options.tls_cert.empty() != options.tls_key.empty()) {
    fail(ErrorCode::invalid_argument, "a client certificate and its key go together");
  }
  const auto pem = [](const std::string& path) { return path.empty() ? "" : read_file(path); };
  return grpc::SslCredentials({pem(options.tls_ca), pem(options.tls_key), pem(options.tls_cert)});
}

class GrpcTransport final : public Transport {
 public:
  GrpcTransport(std::string address, bool uses_tls, const ConnectOptions& options)
      : address_(std::move(address)),
        endpoint_(printable(options.endpoint)),
        uses_tls_(uses_tls),
        options_(options) {
    connect();
  }

  void call(Method method, const std::string& request, const Fd* /*file*/, const Poll& poll,
            const OnReply& on_reply) override {
    const auto connection = connect();
    Stream stream(connection->channel, method, request, connection->token);
    while (stream.read(poll, on_reply, recent_)) continue;
    finish(stream, connection, poll);
  }

  std::unique_ptr<Lease> lease(const std::string& request, const Poll& poll,
                               const OnReply& on_reply) override {
    const auto connection = connect();
    auto stream =
        std::make_unique<Stream>(connection->channel, Method::open, request, connection->token);
    if (!stream->read(poll, on_reply, recent_)) finish(*stream, connection, poll);
    return std::make_unique<OpenCall>(std::move(stream));
  }

  bool shares_memory() const override { return false; }

 private:
  struct Connection {
    std::shared_ptr<grpc::Channel> channel;
    std::string token;
  };

  std::string token() const {
    return options_.token_file.empty() ? "" : read_token(options_.token_file);
  }

  /// Each new one reads the token and the certificates, which may have been renewed.
  std::shared_ptr<const Connection> connect() {
    const std::lock_guard lock(mutex_);
    if (connection_) return connection_;
    grpc::ChannelArguments arguments;
    arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
    arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
    arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
    arguments.SetInt(GRPC_ARG_SERVICE_CONFIG_DISABLE_RESOLUTION, 1);
    arguments.SetInt(GRPC_ARG_MIN_RECONNECT_BACKOFF_MS, 3000);  // It is the timeout of a connect.
    arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, 5000);
    arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 10'000);
    arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
    return connection_ = std::make_shared<Connection>(
               Connection{grpc::CreateCustomChannel("dns:///" + address_,
                                                    credentials(uses_tls_, options_), arguments),
                          token()});
  }

  // A failed channel is dropped, because gRPC would wait longer and longer before reconnecting it,
  // while a new channel resolves the name and connects at once.
  void finish(Stream& stream, const std::shared_ptr<const Connection>& connection,
              const Poll& poll) {
    const auto drop = [&] {
      const std::lock_guard lock(mutex_);
      if (connection_ == connection) connection_.reset();
    };
    try {
      stream.finish(poll, endpoint_);
    } catch (const Disconnected&) {
      drop();
      throw;
    } catch (const Error& error) {
      if (error.code() != ErrorCode::unauthenticated || token() == connection->token) throw;
      drop();
      throw Disconnected("the token has been renewed");
    }
  }

  const std::string address_;
  const std::string endpoint_;
  const bool uses_tls_;
  const ConnectOptions options_;
  std::mutex mutex_;
  std::shared_ptr<const Connection> connection_;
  RecentSlices recent_;
};

}  // namespace

std::unique_ptr<Transport> make_grpc_transport(const std::string& address, bool uses_tls,
                                               const ConnectOptions& options) {
  if (!HostPort::parse(address).is_loopback() && !uses_tls && !options.token_file.empty()) {
    fail(ErrorCode::invalid_argument,
         "a token travels off loopback only under TLS. Use grpcs://{}.", printable(address));
  }
  claim_grpc();
  return std::make_unique<GrpcTransport>(address, uses_tls, options);
}

}  // namespace tensord
