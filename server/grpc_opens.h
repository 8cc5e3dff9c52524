#pragma once

#include <grpcpp/completion_queue.h>
#include <grpcpp/support/async_stream.h>

#include <thread>

#include "server/grpc_calls.h"

namespace tensord {

/// Serves the Open calls. One that holds its version stays open for as long as the checkpoint does,
/// and the synchronous server could notice its end only by polling. These have a thread until they
/// have answered, and from then on cost no processor time.
class GrpcOpens {
 public:
  using Writer = grpc::ServerAsyncWriter<grpc::ByteBuffer>;
  /// Asks the server for the next Open, to be announced under `tag`.
  using Listen = std::function<void(grpc::ServerContext&, grpc::ByteBuffer& request, Writer&,
                                    grpc::ServerCompletionQueue&, void* tag)>;

  /// The server must have started.
  GrpcOpens(std::unique_ptr<grpc::ServerCompletionQueue> queue, Listen listen, GrpcCalls& calls,
            std::size_t max_calls);

  /// The server must have been shut down.
  ~GrpcOpens();

 private:
  struct Call;

  void await_call();
  void start(const std::shared_ptr<Call>& call);
  void answer(const std::shared_ptr<Call>& call);

  const std::unique_ptr<grpc::ServerCompletionQueue> queue_;
  const Listen listen_;
  GrpcCalls& calls_;
  const std::size_t max_calls_;
  /// Each call that has arrived keeps a copy, so its count is theirs plus one.
  const std::shared_ptr<const void> counter_ = std::make_shared<char>();
  std::jthread thread_;
};

}  // namespace tensord
