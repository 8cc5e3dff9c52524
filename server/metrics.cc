#include "server/metrics.h"

#include <prometheus/exposer.h>
#include <prometheus/metric_family.h>

#include <algorithm>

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

// Versions come and go, and would each leave a series behind. So a label says only which are
// outdated.
std::vector<MetricFamily> checkpoint_metrics(const Service& service, std::size_t named) {
  const std::vector<Stock> stocks = service.inventory();
  std::map<std::string, std::uint64_t> sizes;
  for (const Stock& stock : stocks) {
    if (!stock.provenance.name.empty()) sizes[stock.provenance.name] += stock.cached_bytes;
  }
  std::vector<std::pair<std::string, std::uint64_t>> largest(sizes.begin(), sizes.end());
  std::ranges::stable_sort(largest, std::greater(), [](const auto& each) { return each.second; });
  for (std::size_t i = named; i < largest.size(); ++i) sizes.erase(largest[i].first);

  struct Figures {
    std::uint64_t bytes = 0;
    std::set<HolderId> holders{};
    std::uint64_t pins = 0;
  };
  std::map<std::pair<std::string, bool>, Figures> all;
  for (const Stock& stock : stocks) {
    const std::string& name = stock.provenance.name;
    Figures& figures =
        all[{sizes.contains(name) ? printable(name) : "(others)", stock.is_outdated}];
    figures.bytes += stock.cached_bytes;
    figures.pins += stock.pins.size();
    for (const auto& [holder, share] : stock.holders) figures.holders.insert(holder);
  }
  MetricFamily bytes{"tensord_checkpoint_cached_bytes", "Its results in shared memory", Gauge, {}};
  MetricFamily holders{
      "tensord_checkpoint_holders", "Clients that have it open or have tensors", Gauge, {}};
  MetricFamily pins{"tensord_checkpoint_pins", "How many pins keep it", Gauge, {}};
  for (const auto& [key, figures] : all) {
    const std::vector<ClientMetric::Label> labels{{"checkpoint", key.first},
                                                  {"outdated", key.second ? "true" : "false"}};
    add(bytes, figures.bytes, labels);
    add(holders, figures.holders.size(), labels);
    add(pins, figures.pins, labels);
  }
  return {bytes, holders, pins};
}

class ServiceMetrics final : public prometheus::Collectable {
 public:
  ServiceMetrics(const Service& service, std::size_t named) : service_(service), named_(named) {}

  std::vector<MetricFamily> Collect() const override {
    std::vector<MetricFamily> families = call_metrics(service_);
    if (named_ > 0)
      std::ranges::move(checkpoint_metrics(service_, named_), std::back_inserter(families));
    for (const Stat& stat : service_.stats()) {
      const auto type = stat.name.ends_with("_total") ? Counter : Gauge;
      const std::string name = (stat.gpu != nullptr ? "tensord_gpu_" : "tensord_") + stat.name;
      auto family = std::ranges::find(families, name, &MetricFamily::name);
      if (family == families.end())
        family = families.insert(family, {name, std::string(stat.help), type, {}});
      ClientMetric& metric = add(*family, stat.value, {});
      if (stat.gpu != nullptr) metric.label.push_back({"gpu", stat.gpu->uuid()});
    }
    return families;
  }

 private:
  const Service& service_;
  const std::size_t named_;
};

}  // namespace

struct Metrics::State {
  State(const std::string& address, const Service& service, std::size_t named)
      : metrics(std::make_shared<ServiceMetrics>(service, named)), exposer(address) {
    exposer.RegisterCollectable(metrics);
  }

  std::shared_ptr<ServiceMetrics> metrics;
  prometheus::Exposer exposer;
};

Metrics::Metrics(const std::string& address, const Service& service, std::size_t named) {
  try {
    state_ = std::make_unique<State>(address, service, named);
  } catch (const std::runtime_error&) {
    fail(ErrorCode::unavailable, "cannot serve metrics on {}. Is the port in use?", quote(address));
  }
}

Metrics::~Metrics() = default;

}  // namespace tensord
