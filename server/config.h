#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "service/pins.h"
#include "store/source/roots.h"
#include "tensord/options.h"

namespace tensord {

struct GpuChoice {
  /// A number, the start of a UUID, or "all".
  std::string name;
  std::optional<std::uint64_t> budget;
};

/// The daemon's flags and config file, checked against each other. An empty string is "not set".
struct Config {
  std::vector<Root> roots;
  /// Serves all that the user can read, and stops when it has no workers.
  bool on_demand = false;
  std::string socket;
  std::string group;
  std::optional<std::uint64_t> cache_size;
  std::size_t max_idle_files = 1024;
  std::size_t max_connections = 4096;
  std::vector<Pin> preloads;
  std::vector<Pin> pins;
  std::string keeper;
  std::vector<GpuChoice> gpus;

  std::string listen;
  std::string token_file;
  std::string admin_token_file;
  std::string tls_cert;
  std::string tls_key;
  std::string tls_client_ca;
  bool insecure = false;

  ConnectOptions upstream;
  int upstream_timeout_seconds = 20;

  std::string metrics;
  std::size_t metrics_checkpoints = 0;
  std::string health;
  std::string log_level = "info";
  std::string log_format = "text";

  /// The command line, from which it can be read again.
  std::vector<std::string> arguments;
  /// The value of each flag that was given one, by which two readings are compared.
  std::map<std::string, std::vector<std::string>> given;
};

/// Exits after --help, --version or wrong usage.
Config parse_command_line(int argc, char** argv);

/// Reads the same command line, and the file that it names, again. Throws if that is wrong now.
Config read_again(const Config& config);

}  // namespace tensord
