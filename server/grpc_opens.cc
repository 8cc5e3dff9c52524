#include "server/grpc_opens.h"

#include "store/base/fail.h"

namespace tensord {
namespace {

/// What to do when an operation has ended. The queue's thread runs it, and deletes it.
using Sequel = std::function<void(bool has_succeeded)>;

/// What gRPC keeps for a stream, and the kernel for a mapping and a lock.
constexpr std::uint64_t kHoldBytes = 24 << 10;

/// A tag that keeps `call` alive until its operation has ended.
void* keeping(const std::shared_ptr<void>& call) {
  return new Sequel([call](bool /*has_succeeded*/) {});
}

}  // namespace

struct GrpcOpens::Call final : Exchange {
  void poll() override {
    if (is_done) fail(ErrorCode::cancelled, "the caller has gone");
  }

  void send(Reply only) override {
    if (!only.is_last) {
      reservation.grow(bytes_amount(kHoldBytes));
      // A mapping keeps the hold, and takes no descriptor.
      hold = Mapping(only.descriptors.at(0).get(), 0, 1, Mapping::Access::read);
    }
    reply = message_of(std::move(only));
  }

  std::shared_ptr<const void> counted_in;
  grpc::ServerContext context;
  grpc::ByteBuffer request;
  Writer writer{&context};
  std::atomic<bool> is_done = false;
  grpc::ByteBuffer reply;
  std::optional<Clients::Visit> visit;
  Reservation reservation{Expense::connections};
  Mapping hold;
};

GrpcOpens::GrpcOpens(std::unique_ptr<grpc::ServerCompletionQueue> queue, Listen listen,
                     GrpcCalls& calls, std::size_t max_calls)
    : queue_(std::move(queue)), listen_(std::move(listen)), calls_(calls), max_calls_(max_calls) {
  await_call();
  thread_ = std::jthread([this] {
    void* tag = nullptr;
    for (bool has_succeeded = false; queue_->Next(&tag, &has_succeeded);) {
      const std::unique_ptr<Sequel> sequel(static_cast<Sequel*>(tag));
      (*sequel)(has_succeeded);
    }
  });
}

GrpcOpens::~GrpcOpens() {
  while (counter_.use_count() > 1) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  queue_->Shutdown();
}

void GrpcOpens::await_call() {
  const auto call = std::make_shared<Call>();
  auto* when_done = new Sequel([call](bool /*has_succeeded*/) { call->is_done = true; });
  call->context.AsyncNotifyWhenDone(when_done);
  auto* when_arrived = new Sequel([this, call, when_done](bool has_arrived) {
    if (has_arrived) return start(call);
    delete when_done;  // The server has stopped, and a call that never began is never done.
  });
  listen_(call->context, call->request, call->writer, *queue_, when_arrived);
}

void GrpcOpens::start(const std::shared_ptr<Call>& call) {
  call->counted_in = counter_;
  await_call();
  try {
    if (std::cmp_greater(counter_.use_count() - 1, max_calls_)) {
      fail(ErrorCode::limit,
           "{} checkpoints are open over gRPC, the limit that --max-connections sets", max_calls_);
    }
    std::thread([this, call] { answer(call); }).detach();
  } catch (const std::exception&) {
    call->writer.Finish(status_of(current_error(), call->context), keeping(call));
  }
}

void GrpcOpens::answer(const std::shared_ptr<Call>& call) {
  call->visit.emplace(calls_.service().clients(), 0, call->context.peer(), "grpc");
  const grpc::Status status = calls_.answer(Method::open, call->context, call->request, *call);
  if (!status.ok()) return call->writer.Finish(status, keeping(call));
  if (!call->hold.bytes().empty()) return call->writer.Write(call->reply, keeping(call));
  call->writer.WriteAndFinish(call->reply, {}, status, keeping(call));
}

}  // namespace tensord
