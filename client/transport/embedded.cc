#include <unistd.h>

#include "client/transport/transport.h"
#include "service/service.h"
#include "store/source/file_source.h"

namespace tensord {
namespace {

/// With no other worker to share them with, tensors that were let go are kept only this far, which
/// is enough for what is packed ahead of gets that come one at a time.
constexpr std::uint64_t kUnusedBytes = 128 << 20;

/// The service turns every exception into an Error. This keeps the caller's own as it was.
class EmbeddedExchange final : public Exchange {
 public:
  EmbeddedExchange(const Poll& poll, const OnReply& on_reply) : poll_(poll), on_reply_(on_reply) {}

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

  const Poll& poll_;
  const OnReply& on_reply_;
};

StoreOptions store_options() {
  StoreOptions options{{}, std::nullopt, /*max_idle_files=*/16};
  options.sources.push_back(std::make_unique<FileSource>(Roots::everything()));
  return options;
}

class EmbeddedTransport final : public Transport {
 public:
  void call(Method method, const std::string& request, const Poll& poll,
            const OnReply& on_reply) override {
    // No timer runs here, so outdated versions go when another is opened.
    if (method == Method::open) {
      service_->store().catalog.sweep();
      service_->store().cache.trim(kUnusedBytes);
    }
    EmbeddedExchange exchange(poll, on_reply);
    try {
      service_->call(method, request, {getpid(), "embedded", true, true}, exchange);
    } catch (const Error& error) {
      if (exchange.thrown) std::rethrow_exception(exchange.thrown);
      // The next call then maps the file afresh.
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
