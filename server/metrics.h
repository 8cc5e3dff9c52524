#pragma once

#include <memory>
#include <string>

#include "service/service.h"

namespace tensord {

/// Serves Prometheus metrics over HTTP. No label holds text that a caller chose.
class Metrics {
 public:
  Metrics(const std::string& address, const Service& service);
  ~Metrics();

  void record(const Outcome& outcome);

 private:
  struct State;

  std::unique_ptr<State> state_;
};

}  // namespace tensord
