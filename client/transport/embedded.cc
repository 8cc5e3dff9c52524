// The transport of "embedded:", which runs a service inside the worker and calls it directly.
#include <unistd.h>

#include "client/transport/transport.h"
#include "service/service.h"
#include "store/source/file_source.h"

namespace tensord {
namespace {

/// How much the cache keeps of tensors that the worker no longer holds. No other worker can use
/// them, so this is only enough for the neighbours that the cache packs with a single get.
constexpr std::uint64_t kUnusedBytes = 128 << 20;

/// The service turns every exception into an Error. This saves any exception from the caller's own
/// callbacks, so that it can be rethrown unchanged.
class EmbeddedExchange final : public Exchange {
 public:
  EmbeddedExchange(const Fd* file, const Poll& poll, const OnReply& on_reply)
      : file_(file), poll_(poll), on_reply_(on_reply) {}

  const Fd* file() const override { return file_; }

  void poll() override { keeping_exception(poll_); }

  void send(Reply reply) override {
    keeping_exception([&] {
      on_reply_(reply.message, {{&reply.data.bytes, 1}, reply.descriptors});
    });
  }

  std::exception_ptr thrown;

 private:
  template <typename Action>
  void keeping_exception(const Action& action) {
    try {
      action();
    } catch (...) {
      thrown = std::current_exception();
      throw Error(ErrorCode::cancelled, "the caller has given up");
    }
  }

  const Fd* file_;
  const Poll& poll_;
  const OnReply& on_reply_;
};

StoreOptions store_options() {
  StoreOptions options{{}, /*max_idle_files=*/16};
  options.sources.push_back(std::make_unique<FileSource>(Roots::everything()));
  return options;
}

class EmbeddedTransport final : public Transport {
 public:
  void call(Method method, const std::string& request, const Fd* file, const Poll& poll,
            const OnReply& on_reply) override {
    // No timer runs here, so outdated versions go when another is opened.
    if (method == Method::open) {
      service_->store().catalog.sweep();
      service_->store().cache.trim(kUnusedBytes);
      ledger().relieve();
    }
    EmbeddedExchange exchange(file, poll, on_reply);
    try {
      service_->call(method, request, {getpid(), "embedded", true, true}, exchange);
    } catch (const Error& error) {
      if (exchange.thrown) std::rethrow_exception(exchange.thrown);
      // After a read error, drop the file's mapping so that the next call makes a new one.
      if (error.code() == ErrorCode::io) service_->store().catalog.sweep();
      throw;
    }
  }

  std::function<void()> on_release() const override {
    return [weak = std::weak_ptr(service_), owner = getpid()] {
      if (getpid() != owner) return;
      try {
        if (const auto service = weak.lock()) service->store().cache.trim(kUnusedBytes);
      } catch (const Error&) {
        // Out of descriptors. The next release trims.
      }
    };
  }

 private:
  const std::shared_ptr<Service> service_ = std::make_shared<Service>(store_options(), nullptr);
};

}  // namespace

std::unique_ptr<Transport> make_embedded_transport() {
  return std::make_unique<EmbeddedTransport>();
}

}  // namespace tensord
