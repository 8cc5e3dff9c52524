#include "server/daemon.h"
#include "server/log.h"

int main(int argc, char** argv) {
  const tensord::Config config = tensord::parse_command_line(argc, argv);
  tensord::start_logging(config.log_level, config.log_format);
  try {
    tensord::run_daemon(config);
  } catch (const std::exception& error) {
    tensord::log(tensord::Level::error, error.what());
    return 1;
  }
  return 0;
}
