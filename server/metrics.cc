#include "server/metrics.h"

#include <prometheus/exposer.h>
#include <prometheus/metric_family.h>

#include "store/base/fail.h"
#include "store/base/text.h"

namespace tensord {
namespace {

using prometheus::ClientMetric;
using prometheus::MetricFamily;
using enum prometheus::MetricType;

ClientMetric& add(MetricFamily& family, std::uint64_t value,
                  std::vector<ClientMetric::Label> labels) {
  ClientMetric& metric = family.metric.emplace_back();
  metric.label = std::move(labels);
  metric.counter.value = metric.gauge.value = static_cast<double>(value);
  return metric;
}

std::vector<MetricFamily> call_metrics(const Service& service) {
  MetricFamily requests{"tensord_requests_total", "Calls, by transport and method", Counter, {}};
  MetricFamily errors{"tensord_errors_total", "Failed calls, by transport and cause", Counter, {}};
  MetricFamily served{"tensord_served_bytes_total", "Bytes of tensors, by transport", Counter, {}};
  MetricFamily latency{"tensord_request_seconds", "How long calls took", Histogram, {}};
  for (const auto& [name, counts] : service.call_counts()) {
    const ClientMetric::Label transport{"transport", std::string(name)};
    add(served, counts.served_bytes, {transport});
    for (const auto& [code, count] : counts.errors) {
      add(errors, count, {{"code", std::string(to_string(code))}, transport});
    }
    for (const auto& [method, calls] : counts.methods) {
      const ClientMetric::Label label{"method", std::string(to_string(method))};
      add(requests, calls.started, {label, transport});
      auto& histogram = add(latency, 0, {label, transport}).histogram;
      histogram.sample_count = calls.ended_within.back();
      histogram.sample_sum = calls.seconds;
      for (std::size_t i = 0; i < kLatencyBounds.size(); ++i) {
        histogram.bucket.push_back({calls.ended_within[i], kLatencyBounds[i]});
      }
    }
  }
  return {requests, errors, served, latency};
}

class ServiceMetrics final : public prometheus::Collectable {
 public:
  explicit ServiceMetrics(const Service& service) : service_(service) {}

  std::vector<MetricFamily> Collect() const override {
    std::vector<MetricFamily> families = call_metrics(service_);
    for (const Stat& stat : service_.stats()) {
      const auto type = stat.name.ends_with("_total") ? Counter : Gauge;
      families.push_back({"tensord_" + stat.name, std::string(stat.help), type, {}});
      add(families.back(), stat.value, {});
    }
    return families;
  }

 private:
  const Service& service_;
};

}  // namespace

struct Metrics::State {
  State(const std::string& address, const Service& service)
      : metrics(std::make_shared<ServiceMetrics>(service)), exposer(address) {
    exposer.RegisterCollectable(metrics);
  }

  std::shared_ptr<ServiceMetrics> metrics;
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

}  // namespace tensord
