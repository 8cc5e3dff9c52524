#include "server/grpc_calls.h"

#include <google/protobuf/io/coded_stream.h>
#include <openssl/crypto.h>

#include "store/base/fail.h"
#include "store/base/text.h"

namespace tensord {
namespace {

/// A thread's stacks, and gRPC's state.
constexpr std::uint64_t kCallBytes = 48 << 10;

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

bool brings(const grpc::ServerContext& context, const std::string& token) {
  const auto header = context.client_metadata().find("authorization");
  if (token.empty() || header == context.client_metadata().end()) return false;
  const std::string_view value(header->second.data(), header->second.size());
  constexpr std::string_view kScheme = "bearer ";
  return value.size() == kScheme.size() + token.size() &&
         lower_case(value.substr(0, kScheme.size())) == kScheme &&
         CRYPTO_memcmp(&value[kScheme.size()], token.data(), token.size()) == 0;
}

}  // namespace

grpc::Status GrpcCalls::answer(Method method, grpc::ServerContext& context,
                               const grpc::ByteBuffer& request, Exchange& exchange) try {
  const Clients::Visit visit(service_.clients(), 0, context.peer(), "grpc");
  const std::shared_ptr<const Secrets> secrets = credentials_.secrets();
  const bool is_admin = brings(context, secrets->admin_token);
  const Caller caller{visit.id(), "grpc", is_admin, /*shares_memory=*/false};
  if (!is_admin && !secrets->token.empty() && !brings(context, secrets->token)) {
    service_.refuse(method, caller,
                    {ErrorCode::unauthenticated,
                     "the token is missing or wrong. Bring the one in the daemon's --token-file."});
  }
  if (!is_ready_) return {grpc::UNAVAILABLE, "the daemon is starting"};
  const Reservation reservation(Expense::requests, bytes_amount(kCallBytes + request.Length()));
  grpc::Slice bytes;
  if (!request.DumpToSingleSlice(&bytes).ok()) {
    fail(ErrorCode::invalid_argument, "the request cannot be read");
  }
  service_.call(method, {reinterpret_cast<const char*>(bytes.begin()), bytes.size()}, caller,
                exchange);
  return grpc::Status::OK;
} catch (const Error& error) {
  return status_of(error, context);
}

grpc::Status status_of(const Error& error, grpc::ServerContext& context) {
  constexpr std::size_t kMaxMessageBytes = 2500;  // Escaped, it must fit 8 KiB of trailers.
  context.AddTrailingMetadata(kErrorTrailer, std::string(to_string(error.code())));
  return {status_code(error.code()),
          as_utf8(std::string_view(error.what()).substr(0, kMaxMessageBytes))};
}

// The `data` field is written by hand, so that gRPC sends the tensor's bytes from where they lie,
// without a copy. On the wire the reply is ordinary protobuf.
grpc::ByteBuffer message_of(Reply reply) {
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
  return {slices.data(), slices.size()};
}

}  // namespace tensord
