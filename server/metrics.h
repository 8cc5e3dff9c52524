#pragma once

#include <memory>
#include <string>

#include "service/service.h"

namespace tensord {

/// Serves the service's figures to Prometheus over HTTP, reading them afresh for each scrape. The
/// `named` checkpoints that have the most in the cache get figures of their own, under their names.
/// No other label holds text that a caller chose.
class Metrics {
 public:
  Metrics(const std::string& address, const Service& service, std::size_t named);
  ~Metrics();

 private:
  struct State;

  std::unique_ptr<State> state_;
};

}  // namespace tensord
