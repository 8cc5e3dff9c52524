#pragma once

#include <atomic>
#include <memory>

#include "client/gpu_mapper.h"
#include "client/hold.h"
#include "client/mapper.h"
#include "client/transport/transport.h"
#include "proto/messages.h"
#include "tensord/checkpoint.h"

namespace tensord {

/// A request that names the checkpoint and the version in `opened`.
template <typename Request>
Request about(const v1::OpenReply& opened) {
  Request request;
  request.set_checkpoint(opened.checkpoint());
  request.set_version(opened.version());
  return request;
}

struct Listing {
  std::vector<TensorInfo> tensors;
  std::vector<Skipped> skipped;
  std::vector<QuantisedWeight> quantised;
  /// One for each of `quantised`.
  std::vector<v1::ListTensorsReply::Recipe> recipes;
};

/// Makes calls to one daemon with protobuf messages. It adds to a Transport what is the same for
/// all of them: deadlines, cancellation, reconnecting, and starting afresh in a forked child.
/// Thread-safe.
class Link {
 public:
  using Message = google::protobuf::MessageLite;

  /// Undoes what the replies so far have done, because the daemon has gone and the call will be
  /// made again. A call that has none fails if that happens after its first reply.
  using Restart = std::function<void()>;

  /// Checks the options, and connects to nothing yet.
  explicit Link(ConnectOptions options);
  Link(const Link&) = delete;
  Link& operator=(const Link&) = delete;
  ~Link();

  const ConnectOptions& options() const { return options_; }
  bool shares_memory();
  Mapper& mapper();
  GpuMapper& gpu_mapper();

  template <typename Reply, typename Handle>
  void call_with_payload(Method method, const Message& request, const CallOptions& options,
                         const Handle& handle, const Restart& restart, const Fd* file = nullptr) {
    Reply reply;
    exchange(method, request, file, options, restart,
             [&](std::string_view message, const Payload& payload) {
               parse(message, reply);
               handle(reply, payload);
             });
  }

  template <typename Reply, typename Handle>
  void call(Method method, const Message& request, const CallOptions& options, const Handle& handle,
            const Restart& restart) {
    call_with_payload<Reply>(
        method, request, options, [&](Reply& reply, const Payload& /*payload*/) { handle(reply); },
        restart);
  }

  /// For a call with one reply.
  template <typename Reply>
  Reply ask(Method method, const Message& request, const CallOptions& options) {
    Reply answer;
    call<Reply>(
        method, request, options, [&](Reply& reply) { answer = std::move(reply); }, [] {});
    return answer;
  }

  std::vector<std::string> list_checkpoints(const v1::ListCheckpointsRequest& request,
                                            const CallOptions& options);
  Listing list_tensors(const v1::OpenReply& opened, const CallOptions& options);
  std::map<std::string, std::string> metadata(const v1::OpenReply& opened,
                                              const CallOptions& options);
  void verify(const v1::OpenReply& opened, const CallOptions& options);

  std::shared_ptr<Hold> hold(const v1::OpenRequest& request, const CallOptions& options);

  /// One Open call with a hold, which nothing renews.
  std::unique_ptr<Lease> lease(v1::OpenRequest request, v1::OpenReply& reply,
                               const CallOptions& options);

 private:
  struct Session;
  using Attempt = std::function<void(Transport&, const Poll&, const OnReply&)>;

  Session& session();
  void exchange(Method method, const Message& request, const Fd* file, const CallOptions& options,
                const Restart& restart, const OnReply& on_reply);
  void retrying(const CallOptions& options, const Restart& restart, const OnReply& on_reply,
                const Attempt& attempt);

  const ConnectOptions options_;
  std::atomic<Session*> session_ = nullptr;
  /// When the daemon was first missed. The end of time while it answers, and the start if it never
  /// has.
  std::atomic<std::chrono::steady_clock::time_point> missed_since_ =
      std::chrono::steady_clock::time_point::min();
};

}  // namespace tensord
