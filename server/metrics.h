#pragma once

#include <memory>
#include <string>

#include "service/service.h"

namespace tensord {

/// Serves the service's figures to Prometheus over HTTP, reading them afresh for each scrape. No
/// label holds text that a caller chose.
class Metrics {
 public:
  Metrics(const std::string& address, const Service& service);
  ~Metrics();

 private:
  struct State;

  std::unique_ptr<State> state_;
};

}  // namespace tensord
