#include "server/log.h"

#include <spdlog/pattern_formatter.h>
#include <spdlog/sinks/stdout_sinks.h>
#include <spdlog/spdlog.h>

#include <nlohmann/json.hpp>

#include "store/base/text.h"

namespace tensord {
namespace {

/// Writes the message as a JSON string.
class JsonText final : public spdlog::custom_flag_formatter {
 public:
  void format(const spdlog::details::log_msg& record, const std::tm& /*time*/,
              spdlog::memory_buf_t& out) override {
    const std::string text =
        nlohmann::json(std::string(record.payload.data(), record.payload.size())).dump();
    out.append(text.data(), text.data() + text.size());
  }

  std::unique_ptr<custom_flag_formatter> clone() const override {
    return std::make_unique<JsonText>();
  }
};

spdlog::level::level_enum to_spdlog(Level level) {
  return static_cast<spdlog::level::level_enum>(spdlog::level::debug + static_cast<int>(level));
}

}  // namespace

void start_logging(const std::string& level, const std::string& format) {
  // gRPC's own lines would be in neither format.
  if (level != "debug") setenv("GRPC_VERBOSITY", "NONE", /*replace=*/0);
  auto formatter = std::make_unique<spdlog::pattern_formatter>();
  formatter->add_flag<JsonText>('*').set_pattern(
      format == "json" ? R"({"time":"%Y-%m-%dT%T.%e%z","level":"%l","message":%*})"
                       : "%Y-%m-%d %T.%e %-7l %v");
  spdlog::set_default_logger(spdlog::stderr_logger_mt("tensord"));
  spdlog::set_formatter(std::move(formatter));
  set_log_level(level);
}

void set_log_level(const std::string& level) { spdlog::set_level(spdlog::level::from_str(level)); }

bool is_logged(Level level) { return spdlog::should_log(to_spdlog(level)); }

void log(Level level, std::string_view message) {
  spdlog::log(to_spdlog(level), printable(message));
}

}  // namespace tensord
