#include "server/gpus.h"

#include <map>

#include "server/log.h"
#include "store/base/fail.h"
#include "store/base/text.h"

namespace tensord {
namespace {

std::vector<int> numbers_of(const std::string& name) {
  std::vector<int> found;
  std::string known;
  for (const Gpu& gpu : Gpu::all()) {
    if (name == "all" || name == std::to_string(gpu.number()) ||
        lower_case(gpu.uuid()).starts_with(name)) {
      found.push_back(gpu.number());
    }
    known += fmt::format("{}{} is {}", known.empty() ? "" : ", ", gpu.number(), gpu.uuid());
  }
  if (found.size() != 1 && name != "all") {
    fail(ErrorCode::invalid_argument, "{} names {} of the GPUs here: {}", quote(name),
         found.empty() ? "none" : "several", known);
  }
  return found;
}

}  // namespace

Cache::Gpus open_gpus(const Config& config) try {
  std::map<int, std::optional<std::uint64_t>> budgets;
  for (const auto& [name, budget] : config.gpus) {
    for (const int number : numbers_of(name)) budgets[number] = budget;
  }
  Cache::Gpus gpus;
  for (const auto& [number, budget] : budgets) {
    GpuMemory& memory = *gpus.emplace_back(std::make_unique<GpuMemory>(Gpu::at(number), budget));
    if (!config.on_demand) memory.start();
    log(Level::info, fmt::format("GPU {} is {}, with a budget of {}", number, memory.gpu().uuid(),
                                 human_bytes(memory.ledger().budget())));
  }
  return gpus;
} catch (const Error& error) {
  if (!config.on_demand) fail(error.code(), "--gpu: {}", error.what());
  log(Level::warn, error.what());
  return {};
}

}  // namespace tensord
