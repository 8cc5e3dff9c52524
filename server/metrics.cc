#include "server/metrics.h"

#include <prometheus/counter.h>
#include <prometheus/exposer.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>

#include "store/base/fail.h"
#include "store/base/text.h"

namespace tensord {
namespace {

/// Reads the service's figures at each scrape.
class StatCollector final : public prometheus::Collectable {
 public:
  explicit StatCollector(const Service& service) : service_(service) {}

  std::vector<prometheus::MetricFamily> Collect() const override {
    std::vector<prometheus::MetricFamily> families;
    for (const Stat& stat : service_.stats()) {
      prometheus::ClientMetric metric;
      metric.counter.value = metric.gauge.value = static_cast<double>(stat.value);
      families.push_back({"tensord_" + std::string(stat.name),
                          std::string(stat.help),
                          stat.name.ends_with("_total") ? prometheus::MetricType::Counter
                                                        : prometheus::MetricType::Gauge,
                          {metric}});
    }
    return families;
  }

 private:
  const Service& service_;
};

}  // namespace

struct Metrics::State {
  using Counters = prometheus::Family<prometheus::Counter>;

  State(const std::string& address, const Service& service)
      : stats(std::make_shared<StatCollector>(service)), exposer(address) {
    exposer.RegisterCollectable(registry);
    exposer.RegisterCollectable(stats);
  }

  Counters& counters(const char* name, const char* help) const {
    return prometheus::BuildCounter().Name(name).Help(help).Register(*registry);
  }

  std::shared_ptr<prometheus::Registry> registry = std::make_shared<prometheus::Registry>();
  Counters& requests = counters("tensord_requests_total", "Calls, by transport and method");
  Counters& errors = counters("tensord_errors_total", "Failed calls, by transport and cause");
  Counters& served = counters("tensord_served_bytes_total", "Bytes of tensors, by transport");
  prometheus::Family<prometheus::Histogram>& latency = prometheus::BuildHistogram()
                                                           .Name("tensord_request_seconds")
                                                           .Help("How long calls took")
                                                           .Register(*registry);
  std::shared_ptr<StatCollector> stats;
  prometheus::Exposer exposer;
};

Metrics::Metrics(const std::string& address, const Service& service) {
  try {
    state_ = std::make_unique<State>(address, service);
  } catch (const std::runtime_error&) {
    fail(ErrorCode::unavailable, "cannot serve metrics on {}. Is the port in use?", quote(address));
  }
}

Metrics::~Metrics() = default;

void Metrics::record(const Outcome& outcome) {
  static const prometheus::Histogram::BucketBoundaries kSeconds{1e-5, 1e-4, 1e-3, 0.01,
                                                                0.1,  1,    10,   100};
  const std::string transport(outcome.caller.transport);
  const prometheus::Labels labels{{"transport", transport},
                                  {"method", std::string(to_string(outcome.method))}};
  state_->requests.Add(labels).Increment();
  state_->served.Add({{"transport", transport}}).Increment(static_cast<double>(outcome.bytes));
  // A hold ends by being cancelled, after any length of time.
  if (outcome.error && outcome.error->code() == ErrorCode::cancelled) return;
  state_->latency.Add(labels, kSeconds)
      .Observe(std::chrono::duration<double>(outcome.time).count());
  if (!outcome.error) return;
  const std::string code(to_string(outcome.error->code()));
  state_->errors.Add({{"transport", transport}, {"code", code}}).Increment();
}

}  // namespace tensord
