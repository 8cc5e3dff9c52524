// The daemon's log, on standard error. Users' text must be quoted before it comes here.
#pragma once

#include <string>
#include <string_view>

namespace tensord {

enum class Level { debug, info, warn, error };

/// `format` is "text" or "json".
void start_logging(const std::string& level, const std::string& format);

void set_log_level(const std::string& level);

bool is_logged(Level level);
void log(Level level, std::string_view message);

}  // namespace tensord
