#pragma once

#include <chrono>
#include <functional>
#include <mutex>
#include <optional>
#include <string_view>

#include "service/call_counts.h"
#include "service/clients.h"
#include "service/exchange.h"
#include "service/inheritance.h"
#include "service/inventory.h"
#include "tensord/error.h"

namespace tensord {

/// How a call went, for logs and metrics.
struct Outcome {
  Method method;
  const Caller& caller;
  std::optional<Error> error{};
  std::uint64_t bytes = 0;
  std::chrono::steady_clock::duration time{};
};

struct Stat {
  std::string name;
  std::string_view help;
  std::uint64_t value;
  /// If it is about one GPU.
  const Gpu* gpu = nullptr;
};

/// Answers the daemon's calls, whichever transport they came by. It takes a serialised request, and
/// sends serialised replies through the front end's Exchange.
///
/// A call runs on its front end's thread and may block there, on a disk, on another call's decode
/// or on its own caller. Front ends give each call a thread, so that it holds up no other.
class Service {
 public:
  using Observer = std::function<void(const Outcome&)>;

  Service(StoreOptions options, Observer observer);

  /// Throws only Error.
  void call(Method method, std::string_view request, const Caller& caller, Exchange& exchange);

  /// Counts and logs a call that its front end will not let through, and throws `error`.
  [[noreturn]] void refuse(Method method, const Caller& caller, const Error& error);

  /// Counters end in "_total".
  std::vector<Stat> stats() const;

  /// Counts a worker that asked to share on a GPU, and was told to make its own copy.
  void count_gpu_refusal() { ++gpu_refusals_; }

  /// By the name of the transport.
  std::map<std::string_view, CallCounts> call_counts() const;

  /// With so many holds that counting them takes long, the holders come from a sample.
  std::vector<Stock> inventory() const;

  /// What answers Reload, with a line for each thing worth saying. Set it before any call.
  std::function<std::vector<std::string>()> on_reload;

  Store& store() { return store_; }
  Pins& pins() { return pins_; }
  Inheritance& inheritance() { return inheritance_; }
  Clients& clients() { return clients_; }
  std::uint64_t id() const { return id_; }

 private:
  void count_start(Method method, const Caller& caller);
  void record(const Outcome& outcome);

  const std::uint64_t id_;
  const Observer observer_;
  Clients clients_;
  Store store_;
  Pins pins_{store_};
  Inheritance inheritance_{store_, pins_};
  std::atomic<std::uint64_t> gpu_refusals_ = 0;
  mutable std::mutex counts_mutex_;
  std::map<std::string_view, CallCounts> counts_;
};

}  // namespace tensord
