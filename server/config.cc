#include "server/config.h"

#include <toml++/toml.h>

#include <CLI/CLI.hpp>
#include <charconv>
#include <cmath>

#include "proto/address.h"
#include "store/base/fail.h"
#include "store/base/text.h"

namespace tensord {
namespace {

constexpr const char* kExamples = R"(Examples:
  tensord ~/models
  tensord /srv/models --group ml --cache-size 64GiB --preload llama:f32
  tensord /srv/models --listen 0.0.0.0:7400 --token-file token --tls-cert cert.pem --tls-key key.pem
  tensord --upstream grpcs://origin:7400 --upstream-token-file token)";

std::uint64_t parse_size(std::string_view flag, const std::string& text) {
  double number = -1;
  const char* end = text.data() + text.size();
  const char* rest = std::from_chars(text.data(), end, number, std::chars_format::fixed).ptr;
  const std::string unit = lower_case(trim({rest, end}));
  double factor = unit.empty() || unit == "b" ? 1 : 0;
  if (const std::size_t power = std::string_view("kmgt").find(unit.c_str()[0]); power < 4) {
    const std::string ending = unit.substr(1);
    if (ending.empty() || ending == "i" || ending == "ib") factor = std::pow(1024, power + 1);
    if (ending == "b") factor = std::pow(1000, power + 1);
  }
  if (factor == 0 || !(number >= 0 && number * factor < 0x1p62)) {
    fail(ErrorCode::invalid_argument, "{}: {} is no size, such as 8GiB or 500MB", flag,
         quote(text));
  }
  return static_cast<std::uint64_t>(number * factor);
}

std::string scalar_text(const toml::node& node, const std::string& where) {
  if (const auto* text = node.as_string()) return text->get();
  if (const auto* number = node.as_integer()) return std::to_string(number->get());
  if (const auto* flag = node.as_boolean()) return flag->get() ? "true" : "false";
  fail(ErrorCode::invalid_argument, "{} needs a string, a whole number, true or false", where);
}

/// Gives each option that the command line left unset its value from a TOML file.
void apply_file(CLI::App& app, const std::string& path) {
  toml::table table;
  try {
    table = toml::parse(read_file(path), path);
  } catch (const toml::parse_error& error) {
    fail(ErrorCode::invalid_argument, "{}, line {}, is not TOML in UTF-8: {}", printable(path),
         error.source().begin.line, printable(error.description()));
  }
  for (const auto& [key, node] : table) {
    const std::string where =
        fmt::format("{}, line {}: {}", printable(path), key.source().begin.line, quote(key.str()));
    const std::string name(key.str());
    CLI::Option* option = app.get_option_no_throw(name == "roots" ? name : "--" + name);
    if (option == nullptr || !option->get_configurable()) {
      fail(ErrorCode::invalid_argument,
           "{} is an unknown key. The keys are \"roots\" and the flags of \"tensord --help\", such "
           "as \"cache-size\".",
           where);
    }
    if (option->count() > 0) continue;
    if (const toml::array* items = node.as_array()) {
      for (const toml::node& item : *items) option->add_result(scalar_text(item, where));
    } else {
      option->add_result(scalar_text(node, where));
    }
    try {
      if (option->count() > 0) option->run_callback();
    } catch (const CLI::Error& error) {
      fail(ErrorCode::invalid_argument, "{}: {}", where, printable(error.what()));
    }
  }
}

void check(const Config& config) {
  const auto require = [](bool condition, std::string_view message) {
    if (!condition) fail(ErrorCode::invalid_argument, "{}", message);
  };
  require(
      !config.on_demand || (config.roots.empty() && config.group.empty() && config.listen.empty()),
      "--on-demand serves every file to this user alone, so it takes no roots, --group or "
      "--listen");
  require(config.keeper.empty() || config.keeper != config.socket,
          "--keeper and --socket must be two different sockets");
  if (!config.keeper.empty()) socket_address(config.keeper);
  require(config.on_demand || !config.roots.empty() || !config.upstream.endpoint.empty(),
          "name a file or a folder to serve, or an --upstream");
  for (const std::string& address : {config.listen, config.metrics, config.health}) {
    if (!address.empty()) HostPort::parse(address);
  }
  const bool has_tls = !config.tls_cert.empty();
  const bool has_token = !config.token_file.empty() || !config.admin_token_file.empty();
  const bool checks_callers = !config.token_file.empty() || !config.tls_client_ca.empty();
  require(has_tls != config.tls_key.empty(), "--tls-cert and --tls-key go together");
  require(has_tls || config.tls_client_ca.empty(),
          "--tls-client-ca needs --tls-cert and --tls-key");
  if (config.listen.empty()) return;
  require(checks_callers || config.insecure,
          "--listen needs --token-file, or client certificates (--tls-client-ca), or --insecure to "
          "let anyone who can reach the port read the checkpoints");
  require(!checks_callers || !config.insecure,
          "--insecure admits everyone, so it cannot go with --token-file or --tls-client-ca");
  require(!has_token || has_tls || HostPort::parse(config.listen).is_loopback(),
          "a token travels off loopback only under TLS: add --tls-cert and --tls-key");
}

Pin parse_pin(const std::string& text) {
  auto [checkpoint, dtype] = split_dtype(text);
  return {as_utf8(checkpoint), dtype};
}

GpuChoice parse_gpu(std::string_view text) {
  std::string choice = lower_case(trim(text));
  if (choice.starts_with("cuda:")) choice.erase(0, 5);
  const std::size_t colon = choice.find(':');
  GpuChoice gpu{std::string(trim(choice.substr(0, colon))), std::nullopt};
  if (colon != std::string::npos)
    gpu.budget = parse_size("--gpu", std::string(trim(choice.substr(colon + 1))));
  const bool is_number =
      !gpu.name.empty() && gpu.name.find_first_not_of("0123456789") == std::string::npos;
  if (gpu.name.starts_with("mig-")) gpu.name.replace(0, 3, "gpu");
  if (!is_number && gpu.name != "all" && !gpu.name.starts_with("gpu-")) {
    fail(ErrorCode::invalid_argument,
         "--gpu: {} is no GPU. Give a number, a UUID or \"all\", as in 0,1:40GiB.", quote(text));
  }
  return gpu;
}

/// `app` must be blank, and is of no use afterwards but to report a ParseError.
Config parse(CLI::App& app, const std::vector<std::string>& arguments) {
  Config config;
  config.arguments = arguments;
  std::vector<std::string> roots;
  std::vector<std::string> direct;
  std::vector<std::string> preloads;
  std::vector<std::string> pins;
  std::vector<std::string> gpus;
  std::string cache_size;
  std::string file;

  app.get_formatter()->column_width(32);
  app.footer(kExamples);
  app.set_version_flag("--version", "tensord " TENSORD_VERSION);
  const auto add = [&](const char* flag, auto& value, const char* type, const char* help) {
    return app.add_option(flag, value, help)->option_text(type)->allow_extra_args(false);
  };
  app.add_option("roots", roots, "Files and folders to serve")->option_text("ROOT...");
  add("--direct", direct, "ROOT",
      "A root whose files never change: workers map them, with no copy");
  add("--socket", config.socket, "FILE", "The local socket (default: this user's own)");
  add("--group", config.group, "NAME", "A group whose members may use the socket too");
  add("--cache-size", cache_size, "SIZE", "The budget, such as 8GiB (default: 80% of memory)");
  add("--preload", preloads, "CKPT[:DTYPE]", "Build a checkpoint's tensors before serving");
  add("--pin", pins, "CKPT[:DTYPE]", "Build them and never evict them, whatever the version");
  add("--keeper", config.keeper, "FILE", "The socket of a tensord-keeper, to outlive restarts");
  add("--gpu", gpus, "GPU[:SIZE],...",
      "Keep tensors on these GPUs too, each with a budget (experimental)")
      ->delimiter(',');
  add("--max-idle-files", config.max_idle_files, "N", "Unused files to keep mapped (default: 1024)")
      ->check(CLI::Range(0, 30'000));
  add("--max-connections", config.max_connections, "N",
      "Local connections, and gRPC calls, at once (default: 4096)")
      ->check(CLI::Range(1, 1'000'000));
  app.add_flag("--on-demand", config.on_demand,
               "Serve this user every file, and stop after the last worker");
  add("--config", file, "FILE", "A TOML file whose keys are these flags, and \"roots\"")
      ->configurable(false);

  app.option_defaults()->group("Remote callers");
  add("--listen", config.listen, "HOST:PORT", "Serve gRPC here");
  add("--token-file", config.token_file, "FILE", "The token that callers must bring");
  add("--admin-token-file", config.admin_token_file, "FILE", "A token that allows admin calls too");
  add("--tls-cert", config.tls_cert, "FILE", "The daemon's certificate chain, in PEM");
  add("--tls-key", config.tls_key, "FILE", "Its private key");
  add("--tls-client-ca", config.tls_client_ca, "FILE", "Require client certificates from this CA");
  app.add_flag("--insecure", config.insecure, "Let anyone who can reach the port read");

  app.option_defaults()->group("Upstream");
  ConnectOptions& upstream = config.upstream;
  add("--upstream", upstream.endpoint, "ENDPOINT", "Also serve another daemon's checkpoints");
  add("--upstream-token-file", upstream.token_file, "FILE", "The token to bring to it");
  add("--upstream-tls-ca", upstream.tls_ca, "FILE", "The CA that signed its certificate");
  add("--upstream-tls-cert", upstream.tls_cert, "FILE", "A client certificate to show it");
  add("--upstream-tls-key", upstream.tls_key, "FILE", "That certificate's private key");
  add("--upstream-timeout", config.upstream_timeout_seconds, "SECONDS",
      "How long to wait while it is down (default: 20)")
      ->check(CLI::Range(1, 86'400));

  app.option_defaults()->group("Monitoring");
  add("--metrics", config.metrics, "HOST:PORT", "Serve Prometheus metrics at /metrics");
  add("--metrics-checkpoints", config.metrics_checkpoints, "N",
      "Give the N largest checkpoints metrics, which show their names")
      ->check(CLI::Range(0, 1000));
  add("--health", config.health, "HOST:PORT", "Serve gRPC health checks alone, in plain text");
  add("--log-level", config.log_level, "LEVEL", "debug, info (the default), warn or error")
      ->transform(CLI::IsMember({"debug", "info", "warn", "error"}, CLI::ignore_case));
  add("--log-format", config.log_format, "FORMAT", "text (the default) or json")
      ->transform(CLI::IsMember({"text", "json"}, CLI::ignore_case));

  app.parse(std::vector(arguments.rbegin(), arguments.rend()));
  if (!file.empty()) apply_file(app, file);
  for (const std::string& path : roots) config.roots.push_back({path, false});
  for (const std::string& path : direct) config.roots.push_back({path, true});
  std::ranges::transform(preloads, std::back_inserter(config.preloads), parse_pin);
  std::ranges::transform(pins, std::back_inserter(config.pins), parse_pin);
  std::ranges::transform(gpus, std::back_inserter(config.gpus), parse_gpu);
  if (!cache_size.empty()) config.cache_size = parse_size("--cache-size", cache_size);
  for (const CLI::Option* option : app.get_options()) {
    config.given[option->get_single_name()] = option->results();
  }
  check(config);
  return config;
}

}  // namespace

Config parse_command_line(int argc, char** argv) {
  CLI::App app("Serves model checkpoints to many workers from one copy in memory.", "tensord");
  try {
    return parse(app, {argv + 1, argv + argc});
  } catch (const CLI::ParseError& error) {
    std::exit(app.exit(error) == 0 ? 0 : 2);
  } catch (const Error& error) {
    fmt::print(stderr, "tensord: {}\n", error.what());
    std::exit(2);
  }
}

Config read_again(const Config& config) {
  CLI::App app;
  return parse(app, config.arguments);
}

}  // namespace tensord
