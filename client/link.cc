#include "client/link.h"

#include <unistd.h>

#include <thread>

#include "store/base/fail.h"
#include "store/base/text.h"
#include "store/base/wait.h"
#include "store/format/index.h"
#include "store/os/mapping.h"

namespace tensord {
namespace {

using Clock = std::chrono::steady_clock;

/// How long a call waits by default for a daemon that was there.
constexpr std::chrono::milliseconds kRestartTime{5000};
/// A call that loses this many daemons may be what kills them.
constexpr int kMaxInterruptions = 10;

std::unique_ptr<Transport> make_transport(const ConnectOptions& options) {
  const std::string& endpoint = options.endpoint;
  if (endpoint.empty()) return make_local_transport("");
  const std::size_t colon = endpoint.find(':');
  const std::string scheme = lower_case(endpoint.substr(0, colon));
  std::string rest = colon == std::string::npos ? "" : endpoint.substr(colon + 1);
  if (rest.starts_with("//")) rest.erase(0, 2);
  if (scheme == "unix" && !rest.empty()) return make_local_transport(rest);
  if (scheme == "embedded" && rest.empty()) return make_embedded_transport();
  if (scheme == "grpc" || scheme == "grpcs") {
    if (rest.ends_with('/')) rest.pop_back();
    return make_grpc_transport(rest, scheme == "grpcs", options);
  }
  fail(ErrorCode::invalid_argument,
       "{} is no endpoint. Use unix:FILE, grpc://HOST:PORT, grpcs://HOST:PORT or embedded:.",
       quote(endpoint));
}

std::string serialise(const Link::Message& request) {
  std::string bytes = request.SerializeAsString();
  if (bytes.size() > kMaxRequestBytes) {
    fail(ErrorCode::limit, "the request has {} bytes, and the limit is {}. Split the batch.",
         with_commas(bytes.size()), with_commas(kMaxRequestBytes));
  }
  return bytes;
}

}  // namespace

// The daemon sends a locked descriptor, and the hold lasts as long as that lock. A mapping of the
// descriptor keeps the lock too, and does not count against the limit on open files.
std::unique_ptr<Lease> Transport::lease(const std::string& request, const Poll& poll,
                                        const OnReply& on_reply) {
  struct Mapped final : Lease {
    Mapping mapping;
  };
  auto lease = std::make_unique<Mapped>();
  call(Method::open, request, nullptr, poll, [&](std::string_view message, const Payload& payload) {
    for (const Fd& file : payload.descriptors) {
      lease->mapping = Mapping(file.get(), 0, 1, Mapping::Access::read);
    }
    on_reply(message, payload);
  });
  return lease;
}

/// The connections and mappings of one process. A forked child makes its own session, and never
/// uses or frees its parent's: the sockets are shared with the parent, and any lock may have been
/// held at the fork.
struct Link::Session {
  std::unique_ptr<Transport> transport;
  Mapper mapper{transport->on_release()};
  GpuMapper gpu_mapper{};
  pid_t process = getpid();
  HoldWatcher watcher{};  // Last, because its thread uses the rest.
};

Link::Link(ConnectOptions options) : options_(std::move(options)) { session(); }

Link::~Link() {
  if (session_.load()->process == getpid()) delete session_.load();
}

Link::Session& Link::session() {
  Session* current = session_;
  if (current != nullptr && current->process == getpid()) return *current;
  std::unique_ptr<Session> fresh(new Session{make_transport(options_)});
  return session_.compare_exchange_strong(current, fresh.get()) ? *fresh.release() : *current;
}

bool Link::shares_memory() { return session().transport->shares_memory(); }

Mapper& Link::mapper() { return session().mapper; }

GpuMapper& Link::gpu_mapper() { return session().gpu_mapper; }

void Link::retrying(const CallOptions& options, const Restart& restart, const OnReply& on_reply,
                    const Attempt& attempt) {
  auto hook_ran = Clock::now();
  const Poll poll = [&] {
    const auto now = Clock::now();
    if (options.stop.stop_requested()) fail(ErrorCode::cancelled, "the call was cancelled");
    if (options.deadline && now >= *options.deadline) {
      fail(ErrorCode::deadline_exceeded, "the call did not end by its deadline");
    }
    if (options.on_wait && now - hook_ran >= kPollInterval / 2) {
      hook_ran = now;
      options.on_wait();
    }
  };
  bool has_replied = false;
  const OnReply note_reply = [&](std::string_view message, const Payload& payload) {
    has_replied = true;
    on_reply(message, payload);
  };
  // Every call is safe to repeat. There is always a second try, because the first may have used an
  // old connection to a daemon that has since restarted.
  auto failed_at = Clock::time_point::max();
  for (int tries = 1, interruptions = 0;; ++tries) {
    poll();
    try {
      attempt(*session().transport, poll, note_reply);
      missed_since_ = Clock::time_point::max();
      return;
    } catch (const Disconnected& error) {
      if (has_replied && !restart) throw;
      const auto now = Clock::now();
      const bool was_interrupted =
          has_replied || error.sign() == Disconnected::Sign::was_in_this_call;
      if (was_interrupted && ++interruptions <= kMaxInterruptions) failed_at = now;
      failed_at = std::min(failed_at, now);
      auto answering = Clock::time_point::max();
      missed_since_.compare_exchange_strong(answering, now);
      const bool is_expected = was_interrupted || error.sign() != Disconnected::Sign::none ||
                               missed_since_.load() > now - kRestartTime;
      const auto wait =
          options_.wait.value_or(is_expected ? kRestartTime : std::chrono::milliseconds(0));
      if (tries > 1 && now - failed_at >= wait) throw;
    }
    if (std::exchange(has_replied, false)) restart();
    if (tries > 1) std::this_thread::sleep_for(kPollInterval);
  }
}

void Link::exchange(Method method, const Message& request, const Fd* file,
                    const CallOptions& options, const Restart& restart, const OnReply& on_reply) {
  const std::string bytes = serialise(request);
  retrying(options, restart, on_reply,
           [&](Transport& transport, const Poll& poll, const OnReply& handle) {
             transport.call(method, bytes, file, poll, handle);
           });
}

std::vector<std::string> Link::list_checkpoints(const v1::ListCheckpointsRequest& request,
                                                const CallOptions& options) {
  std::vector<std::string> names;
  call<v1::ListCheckpointsReply>(
      Method::list_checkpoints, request, options,
      [&](const auto& reply) {
        names.insert(names.end(), reply.checkpoints().begin(), reply.checkpoints().end());
      },
      [&] { names.clear(); });
  return names;
}

Listing Link::list_tensors(const v1::OpenReply& opened, const CallOptions& options) {
  Listing all;
  all.tensors.reserve(std::min<std::size_t>(opened.tensors(), kMaxTensors));
  call<v1::ListTensorsReply>(
      Method::list_tensors, about<v1::ListTensorsRequest>(opened), options,
      [&](const auto& reply) {
        for (const auto& tensor : reply.tensors()) {
          all.tensors.push_back({tensor.name(),
                                 parse_dtype(tensor.dtype()),
                                 {tensor.shape().begin(), tensor.shape().end()},
                                 tensor.alias_of()});
        }
        for (const auto& weight : reply.quantised()) {
          all.quantised.push_back({weight.name(),
                                   {weight.shape().begin(), weight.shape().end()},
                                   weight.scheme(),
                                   {weight.parts().begin(), weight.parts().end()},
                                   weight.refusal()});
          all.recipes.push_back(weight.recipe());
        }
        for (const auto& entry : reply.skipped()) {
          all.skipped.push_back({entry.name(), entry.reason()});
        }
      },
      [&] { all = {}; });
  return all;
}

std::map<std::string, std::string> Link::metadata(const v1::OpenReply& opened,
                                                  const CallOptions& options) {
  std::map<std::string, std::string> all;
  call<v1::MetadataReply>(
      Method::get_metadata, about<v1::CheckpointRef>(opened), options,
      [&](const auto& reply) {
        for (const auto& pair : reply.pairs()) all[pair.key()] += pair.value();
      },
      [&] { all.clear(); });
  return all;
}

void Link::verify(const v1::OpenReply& opened, const CallOptions& options) {
  ask<v1::Empty>(Method::verify, about<v1::CheckpointRef>(opened), options);
}

std::shared_ptr<Hold> Link::hold(const v1::OpenRequest& request, const CallOptions& options) {
  auto hold = std::make_shared<Hold>(*this, request, options);
  if (hold->opened().variant() != request.variant()) {
    fail(ErrorCode::unsupported,
         "the daemon is too old to know variants. Name the variant's file.");
  }
  if (!shares_memory()) session().watcher.watch(hold);
  return hold;
}

std::unique_ptr<Lease> Link::lease(v1::OpenRequest request, v1::OpenReply& reply,
                                   const CallOptions& options) {
  request.set_hold(true);
  const std::string bytes = serialise(request);
  std::unique_ptr<Lease> lease;
  retrying(
      options, [] {}, [&](std::string_view message, const Payload&) { parse(message, reply); },
      [&](Transport& transport, const Poll& poll, const OnReply& handle) {
        lease = transport.lease(bytes, poll, handle);
      });
  return lease;
}

}  // namespace tensord
