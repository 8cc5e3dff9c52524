#include "server/daemon.h"

#include <malloc.h>

#include <boost/asio/io_context.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/signal_set.hpp>
#include <future>
#include <list>
#include <thread>

#include "server/grpc_server.h"
#include "server/local_server.h"
#include "server/log.h"
#include "server/metrics.h"
#include "server/notify.h"
#include "server/socket_file.h"
#include "server/upstream/upstream.h"
#include "store/base/fail.h"
#include "store/base/text.h"
#include "store/os/machine.h"
#include "store/source/file_source.h"

namespace tensord {
namespace {

namespace asio = boost::asio;
using namespace std::chrono_literals;

constexpr auto kTrimInterval = 100ms;
constexpr int kTrimsPerSweep = 5;
/// Sweeps come one trim later for each so many open checkpoints, which bounds their cost.
constexpr int kCheckpointsPerTrim = 50;
/// How long a daemon on demand waits for another worker, such as one that is restarted.
constexpr auto kLinger = 5s;
/// How long calls get to end at a stop. One that waits on a hung mount never does.
constexpr unsigned kGraceSeconds = 3;

void prepare_process() {
  if (!raise_descriptor_limit()) {
    log(Level::warn, fmt::format("cannot raise the limit of {} descriptors", descriptor_limit()));
  }
  std::signal(SIGPIPE, SIG_IGN);
  // Stream buffers are reused from the heap instead of being mapped and faulted in each time.
  mallopt(M_MMAP_THRESHOLD, 4 << 20);
  // An idle daemon keeps up to the threshold in each arena but the first.
  mallopt(M_TRIM_THRESHOLD, 4 << 20);
  mallopt(M_ARENA_MAX, 4);
  // Small blocks that wait in fast bins would keep an arena's end from being given back.
  mallopt(M_MXFAST, 0);
}

StoreOptions store_options(const Config& config) {
  StoreOptions options{{}, config.max_idle_files};
  if (!config.roots.empty()) {
    options.sources.push_back(std::make_unique<FileSource>(
        Roots(config.roots, [](const std::string& message) { log(Level::warn, message); })));
  }
  if (config.on_demand)
    options.sources.push_back(std::make_unique<FileSource>(Roots::everything()));
  if (!config.upstream.endpoint.empty()) {
    options.sources.push_back(
        make_upstream(config.upstream, std::chrono::seconds(config.upstream_timeout_seconds)));
  }
  return options;
}

Level level_of(const Outcome& outcome) {
  const bool is_admin = outcome.method >= Method::load && outcome.method <= Method::list_clients;
  if (!outcome.error) return is_admin ? Level::info : Level::debug;
  switch (outcome.error->code()) {
    case ErrorCode::cancelled:
    case ErrorCode::invalid_argument:
    case ErrorCode::out_of_range:
    case ErrorCode::tensor_not_found: return Level::debug;
    case ErrorCode::internal:
    case ErrorCode::io: return Level::error;
    default: return Level::warn;
  }
}

/// Returns false if it was stopped.
bool pause(const std::stop_token& stop, std::chrono::seconds time) {
  std::mutex mutex;
  std::unique_lock lock(mutex);
  return !std::condition_variable_any().wait_for(lock, stop, time,
                                                 [&] { return stop.stop_requested(); });
}

class Daemon {
 public:
  explicit Daemon(const Config& config)
      : config_(config),
        group_(config.group.empty() ? std::nullopt : std::optional(find_group(config.group))),
        service_(store_options(config), [this](const Outcome& outcome) { observe(outcome); }),
        socket_file_(std::in_place, config.socket, group_) {
    if (!config.metrics.empty()) metrics_.emplace(config.metrics, service_);
    if (!config.health.empty()) ports_.emplace_back(loop_.get_executor(), config.health);
    if (!config.listen.empty()) ports_.emplace_back(loop_.get_executor(), config, service_);
  }

  void run() {
    signals_.async_wait([this](boost::system::error_code, int) { loop_.stop(); });
    // Preloading can take minutes, during which signals and health checks are answered.
    const std::jthread starter([this](const std::stop_token& stop) {
      try {
        std::vector<Preload> waiting = config_.preloads;
        preload(waiting, stop, /*is_first=*/true);
        asio::post(loop_, [this] { open_doors(); });
        while (!waiting.empty() && pause(stop, 1s)) preload(waiting, stop, /*is_first=*/false);
      } catch (const std::exception&) {
        asio::post(loop_, [error = current_error()] { throw error; });
      }
    });
    tend(0);
    loop_.run();

    log(Level::info, "stopping; workers keep the tensors that they have");
    notify_systemd("STOPPING=1");
    socket_file_.reset();
    std::signal(SIGALRM, [](int) { _exit(0); });
    alarm(kGraceSeconds);
  }

 private:
  void observe(const Outcome& outcome) {
    has_worked_ = true;
    const Level level = level_of(outcome);
    if (!is_logged(level)) return;
    log(level, fmt::format("{} for {}: {}", to_string(outcome.method),
                           service_.clients().describe(outcome.caller.id),
                           outcome.error ? outcome.error->what()
                                         : fmt::format("{} in {} us", human_bytes(outcome.bytes),
                                                       outcome.time / 1us)));
  }

  /// Leaves in `waiting` those that would fit, if others did not have the memory now. Workers that
  /// hold an earlier daemon's tensors are no reason to exit, and be started again and again.
  void preload(std::vector<Preload>& waiting, const std::stop_token& stop, bool is_first) {
    const Poll poll = [&] {
      if (stop.stop_requested()) fail(ErrorCode::cancelled, "the daemon is stopping");
    };
    std::uint64_t total = 0;
    std::erase_if(waiting, [&](const Preload& each) {
      std::uint64_t bytes = 0;
      try {
        service_.preload(each.checkpoint, each.dtype, poll, [&](std::uint64_t size) {
          bytes = size;
          if ((total += size) <= ledger().largest_budget()) return;
          fail(ErrorCode::invalid_argument,
               "the checkpoints to --preload need {} or more, but the budget is {}. Raise "
               "--cache-size.",
               human_bytes(total), human_bytes(ledger().largest_budget()));
        });
      } catch (const Error& error) {
        const bool may_fit = error.code() == ErrorCode::out_of_memory;
        if (is_first && !may_fit) throw;
        if (is_first || !may_fit) {
          log(Level::warn, fmt::format("cannot preload {}{}: {}", quote(each.checkpoint),
                                       may_fit ? " until memory is free" : "", error.what()));
        }
        return !may_fit;
      }
      log(Level::info, fmt::format("preloaded {}: {}", quote(each.checkpoint), human_bytes(bytes)));
      return true;
    });
  }

  void open_doors() {
    local_.emplace(loop_.get_executor(), socket_file_->listen(), service_, group_,
                   config_.max_connections);
    for (GrpcServer& port : ports_) port.set_ready(true);
    log(Level::info,
        fmt::format("ready on unix:{}{}, with a budget of {}", socket_file_->path().native(),
                    config_.listen.empty() ? "" : " and " + config_.listen,
                    human_bytes(ledger().budget())));
    notify_systemd("READY=1");
  }

  /// Connections are accepted on this thread too, so none can slip in between the look and the
  /// stop.
  void stop_if_deserted() {
    const auto now = std::chrono::steady_clock::now();
    if (was_busy_ || !local_ || local_->has_connections() ||
        service_.store().cache.census({}).held_bytes > 0) {
      needed_at_ = now;
    }
    if (now - needed_at_ >= kLinger) loop_.stop();
  }

  /// Gives memory back. Nothing here may wait on a disk, so sweeps get threads of their own.
  void tend(int rounds_to_sweep) {
    try {
      service_.store().cache.trim();
      ledger().relieve();
      if (rounds_to_sweep <= 0) {
        rounds_to_sweep = kTrimsPerSweep +
                          static_cast<int>(service_.store().catalog.size()) / kCheckpointsPerTrim;
        for (GrpcServer& port : ports_) port.tidy();
        sweeps_.remove_if(
            [](auto& sweep) { return sweep.wait_for(0s) == std::future_status::ready; });
        sweeps_.push_back(
            std::async(std::launch::async, [this] { service_.store().catalog.sweep(); }));
        // The heap is trimmed once a burst of work has ended.
        const bool is_busy = has_worked_.exchange(false);
        if (std::exchange(was_busy_, is_busy) && !is_busy) malloc_trim(0);
        if (config_.on_demand) stop_if_deserted();
      }
    } catch (const std::exception& error) {
      log(Level::debug, error.what());  // Out of descriptors or threads. The next round retries.
    }
    timer_.expires_after(kTrimInterval);
    timer_.async_wait([this, rounds_to_sweep](boost::system::error_code cancelled) {
      if (!cancelled) tend(rounds_to_sweep - 1);
    });
  }

  const Config& config_;
  const std::optional<gid_t> group_;
  std::atomic<bool> has_worked_ = true;
  bool was_busy_ = false;
  std::chrono::steady_clock::time_point needed_at_;

  asio::io_context loop_;
  asio::signal_set signals_{loop_, SIGTERM, SIGINT};
  asio::steady_timer timer_{loop_};

  Service service_;
  std::optional<SocketFile> socket_file_;
  std::optional<Metrics> metrics_;
  std::list<std::future<void>> sweeps_;
  std::list<GrpcServer> ports_;
  std::optional<LocalServer> local_;
};

}  // namespace

void run_daemon(const Config& config) {
  prepare_process();
  ledger().set_budget(config.cache_size);
  Daemon(config).run();
}

}  // namespace tensord
