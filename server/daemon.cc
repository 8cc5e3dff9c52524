#include "server/daemon.h"

#include <fcntl.h>
#include <malloc.h>

#include <boost/asio/io_context.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/signal_set.hpp>
#include <future>
#include <list>
#include <thread>

#include "server/gpus.h"
#include "server/grpc_server.h"
#include "server/keeper/remote_depot.h"
#include "server/local_server.h"
#include "server/log.h"
#include "server/metrics.h"
#include "server/preload.h"
#include "server/settings.h"
#include "server/socket/socket_file.h"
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
  // Once there are threads, each doubling of the descriptor table stalls them all for milliseconds.
  const Fd highest(fcntl(STDERR_FILENO, F_DUPFD_CLOEXEC,
                         static_cast<int>(std::min<std::uint64_t>(descriptor_limit(), 32768)) - 1));
  std::signal(SIGPIPE, SIG_IGN);
  // Stream buffers are reused from the heap instead of being mapped and faulted in each time.
  mallopt(M_MMAP_THRESHOLD, 4 << 20);
  // An idle daemon keeps up to the threshold in each arena but the first.
  mallopt(M_TRIM_THRESHOLD, 4 << 20);
  mallopt(M_ARENA_MAX, 4);
  // Small blocks that wait in fast bins would keep an arena's end from being given back.
  mallopt(M_MXFAST, 0);
}

/// Null if there is nowhere to deposit.
std::shared_ptr<RemoteDepot> depot_of(const Config& config) {
  // A daemon on demand may have inherited the variable of its first worker's service.
  if (config.keeper.empty() && (config.on_demand || !connect_to_systemd())) return nullptr;
  const std::string other =
      config.keeper.empty() ? "systemd" : "the keeper at " + quote(config.keeper);
  return std::make_shared<RemoteDepot>(config.keeper, [other](const std::string& trouble) {
    if (trouble.empty()) return log(Level::info, other + " has the cache again");
    log(Level::warn,
        fmt::format("a restart would lose the cache until {} is back: {}", other, trouble));
  });
}

Level level_of(const Outcome& outcome) {
  const bool is_admin = outcome.method >= Method::load && outcome.method != Method::digest &&
                        outcome.method != Method::share;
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

Poll poll_for(const std::stop_token& stop) {
  return [stop] {
    if (stop.stop_requested()) fail(ErrorCode::cancelled, "the daemon is stopping");
  };
}

/// Runs `round` now and after each `pause`, until the stop. One that fails is made good by the
/// next.
void repeat(const std::stop_token& stop, std::chrono::milliseconds pause,
            const std::function<void()>& round) {
  std::mutex mutex;
  std::unique_lock lock(mutex);
  do {
    try {
      round();
    } catch (const std::exception& error) {
      log(Level::debug, error.what());
    }
  } while (!std::condition_variable_any().wait_for(lock, stop, pause,
                                                   [&] { return stop.stop_requested(); }));
}

class Daemon {
 public:
  explicit Daemon(const Config& config)
      : config_(config),
        group_(config.group.empty() ? std::nullopt : std::optional(find_group(config.group))),
        depot_(depot_of(config)),
        credentials_(Secrets::read(config)),
        service_(store_options(), [this](const Outcome& outcome) { observe(outcome); }),
        socket_file_(std::in_place, config.socket, group_),
        settings_(config, service_, files_, credentials_) {
    service_.on_reload = [this] { return settings_.reload(); };
    if (!config.metrics.empty())
      metrics_.emplace(config.metrics, service_, config.metrics_checkpoints);
    if (!config.health.empty()) ports_.emplace_back(loop_.get_executor(), config.health);
    if (!config.listen.empty())
      ports_.emplace_back(loop_.get_executor(), config, credentials_, service_);
  }

  void run(std::vector<NamedFile> from_systemd) {
    std::list<std::jthread> threads;
    // However this ends, the next daemon gets the cache as it is now.
    const AtExit stop([&] {
      if (depot_) depot_->close();
      socket_file_.reset();
      for (std::jthread& thread : threads) thread.request_stop();
      static int status = 0;
      status = std::uncaught_exceptions();
      std::signal(SIGALRM, [](int) { _exit(status); });
      alarm(kGraceSeconds);
    });
    if (depot_) inherit(std::move(from_systemd));
    await_signal();
    threads.push_back(start(std::bind_front(&Daemon::build, this)));
    threads.push_back(
        start([this](const auto& token) { service_.inheritance().confirm(poll_for(token)); }));
    if (depot_) {
      threads.push_back(
          start([this](const auto& token) { repeat(token, 500ms, [&] { depot_->mend(); }); }));
    }
    if (!config_.listen.empty()) {
      threads.push_back(start(
          [this](const auto& token) { repeat(token, 2s, [&] { settings_.renew_secrets(); }); }));
    }
    tend(0);
    loop_.run();
    log(Level::info, "stopping; workers keep the tensors that they have");
    notify_systemd("STOPPING=1");
  }

 private:
  StoreOptions store_options() {
    StoreOptions options{{}, config_.max_idle_files, depot_, open_gpus(config_)};
    auto files =
        std::make_unique<FileSource>(config_.on_demand ? Roots::everything() : roots_of(config_));
    if (!config_.on_demand) files_ = files.get();
    options.sources.push_back(std::move(files));
    if (!config_.upstream.endpoint.empty()) {
      options.sources.push_back(make_upstream(
          config_.upstream, std::chrono::seconds(config_.upstream_timeout_seconds),
          [this](const std::string& key) { return service_.store().cache.has_results(key); }));
    }
    return options;
  }

  void inherit(std::vector<NamedFile> from_systemd) {
    std::vector<Deposited> files = depot_->collect(std::move(from_systemd));
    const std::size_t dropped = service_.inheritance().adopt(std::move(files));
    service_.pins().configure(config_.pins);
    const Cache& cache = service_.store().cache;
    const CacheCounts counts = cache.counts();
    has_inherited_ = counts.adoptions > 0;
    if (has_inherited_) {
      std::uint64_t bytes = counts.bytes;
      for (const auto& gpu : cache.gpus()) bytes += cache.counts(gpu.get()).bytes;
      log(Level::info, fmt::format("adopted {} segments, {}", with_commas(counts.adoptions),
                                   human_bytes(bytes)));
    }
    if (dropped > 0) {
      log(Level::warn,
          fmt::format(
              "dropped {} of the kept files: they are damaged, of an unknown "
              "version, on a GPU that --gpu does not name, or past the limit on descriptors",
              with_commas(dropped)));
    }
  }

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

  void follow_pins(const Poll& poll) {
    const auto report = [](const Pin& pin, const std::string& news, bool is_trouble) {
      log(is_trouble ? Level::warn : Level::info,
          fmt::format("{} {}: {}", is_trouble ? "cannot pin" : "pinned", quote(pin.checkpoint),
                      news));
    };
    if (service_.pins().follow(poll, report)) service_.inheritance().record_names();
  }

  /// Builds what the config names, and from then on keeps it built. That can take minutes, during
  /// which signals and health checks are answered.
  void build(const std::stop_token& stop) {
    const Poll poll = poll_for(stop);
    std::vector<Pin> waiting = config_.preloads;
    // If an earlier daemon has left something, its workers are waiting for this one.
    if (!has_inherited_) {
      preload(service_, waiting, poll, /*is_strict=*/true);
      follow_pins(poll);
    }
    asio::post(loop_, [this] { open_doors(); });
    repeat(stop, 2s, [&] {
      follow_pins(poll);
      preload(service_, waiting, poll, /*is_strict=*/false);
    });
  }

  /// Runs `work` on a thread of its own. If it fails, so does the daemon.
  std::jthread start(const std::function<void(const std::stop_token&)>& work) {
    return std::jthread([this, work](const std::stop_token& stop) {
      try {
        work(stop);
      } catch (const std::exception&) {
        asio::post(loop_, [error = current_error()] { throw error; });
      }
    });
  }

  /// Runs `work`, which may wait on a disk, beside the event loop.
  void hand_off(const std::function<void()>& work) {
    errands_.remove_if([](auto& each) { return each.wait_for(0s) == std::future_status::ready; });
    errands_.push_back(std::async(std::launch::async, work));
  }

  void await_signal() {
    signals_.async_wait([this](boost::system::error_code /*error*/, int number) {
      if (number != SIGHUP) return loop_.stop();
      await_signal();
      hand_off([this] {
        try {
          settings_.reload();
        } catch (const Error& error) {
          log(Level::error, error.what());
        }
      });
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
      if (rounds_to_sweep % kTrimsPerSweep == 0) socket_file_->show_life();
      if (rounds_to_sweep <= 0) {
        rounds_to_sweep = kTrimsPerSweep +
                          static_cast<int>(service_.store().catalog.size()) / kCheckpointsPerTrim;
        for (GrpcServer& port : ports_) port.tidy();
        hand_off([this] { service_.store().catalog.sweep(); });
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
  bool has_inherited_ = false;
  bool was_busy_ = false;
  std::chrono::steady_clock::time_point needed_at_;

  asio::io_context loop_;
  asio::signal_set signals_{loop_, SIGTERM, SIGINT, SIGHUP};
  asio::steady_timer timer_{loop_};

  const std::shared_ptr<RemoteDepot> depot_;
  Credentials credentials_;
  FileSource* files_ = nullptr;  ///< The service owns it.
  Service service_;
  std::optional<SocketFile> socket_file_;
  Settings settings_;
  std::optional<Metrics> metrics_;
  std::list<std::future<void>> errands_;
  std::list<GrpcServer> ports_;
  std::optional<LocalServer> local_;
};

}  // namespace

void run_daemon(const Config& config) {
  std::vector<NamedFile> from_systemd = take_from_systemd();
  prepare_process();
  Daemon(config).run(std::move(from_systemd));
}

}  // namespace tensord
