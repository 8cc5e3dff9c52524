// The config file, logs and metrics.
#include <nlohmann/json.hpp>
#include <sstream>

#include "tests/daemon/served.h"

namespace tensord::test {

TEST_CASE("the config file has the flags' names, and flags win") {
  const TempDir folder;
  write_sample(folder / "model", vectors(1, 8));
  write_file(folder / "config", "\xef\xbb\xbfroots = ['" + folder.path().native() +
                                    "']\r\ncache-size = '1.5 gib'  # plenty\r\npreload = "
                                    "[\r\n'model:F32']\r\ninsecure = false\r\n");
  CHECK(Daemon({"--config", folder / "config"}).stat("budget_bytes") == 1536 * kMiB);
  const Daemon daemon({"--config", folder / "config", "--cache-size", "5MB"});
  CHECK(daemon.stat("budget_bytes") == 5'000'000);
  CHECK(daemon.stat("decoded_bytes_total") == 32);
}

TEST_CASE("a wrong config file is wrong usage, with the line and the cause") {
  const TempDir folder;
  const auto refusal = [&](const std::string& text) {
    write_file(folder / "config", text);
    const Output output = run({program("tensord"), folder.path(), "--config", folder / "config"});
    CHECK(output.code == 2);
    return output.err;
  };
  CHECK_SAYS(refusal("\ncache_size = '1GiB'"), "line 2: \"cache_size\" is an unknown key");
  CHECK_SAYS(refusal("[tensord]\ngroup = 'a'"), "\"tensord\" is an unknown key");
  CHECK_SAYS(refusal("config = 'other'"), "unknown key");
  CHECK_SAYS(refusal("cache-size = 8GiB"), "line 1, is not TOML");
  CHECK_SAYS(refusal("cache-size = '8 gigs'"), "is no size");
  CHECK_SAYS(refusal("max-connections = 'many'"), "\"max-connections\"");
  CHECK_SAYS(refusal("socket = ['a', 'b']"), "\"socket\"");
}

TEST_CASE("a name stays text in the log, as text and as JSON") {
  const std::string name = "a\"b\n\x1b[2J{}%s";
  const Served text;
  CHECK_FAILS(text.open(name), checkpoint_not_found, R"(a"b\x0a\x1b[2J{}%s)");
  CHECK_SAYS(text.daemon.log(), R"(a"b\x0a\x1b[2J{}%s)");

  const Served json(vectors(1, 8), {"--log-format", "json"});
  CHECK_FAILS(json.open(name), checkpoint_not_found, "roots");
  std::istringstream lines(json.daemon.log());
  nlohmann::json last;
  for (std::string line; std::getline(lines, line);) last = nlohmann::json::parse(line);
  CHECK(last["level"] == "warning");
  CHECK_SAYS(last["message"].get<std::string>(), R"(a"b\x0a)");
}

TEST_CASE("metrics count requests, errors, bytes and sharing" * doctest::skip(!kHasGrpc)) {
  const std::string address = free_address();
  const Served served(vectors(2, 1024), {"--metrics", address}, {.grpc = true});
  const auto held = served.open().load(kAsF32);
  const Checkpoint remote = Client::connect(served.daemon.remote()).open("model");
  CHECK(is_sample(remote.get("t0", {.dtype = DType::f32})));
  CHECK_FAILS(remote.get("absent"), tensor_not_found, "absent");
  for (const char* line : {R"(tensord_requests_total{method="Fetch",transport="grpc"} 2)",
                           R"(tensord_errors_total{code="tensor_not_found",transport="grpc"} 1)",
                           R"(tensord_request_seconds_count{method="Fetch",transport="unix"} 1)",
                           R"(_seconds_bucket{method="Fetch",transport="grpc",le="+Inf"} 2)",
                           "tensord_failed_calls_total 1", "tensord_delivered_bytes_total 10240",
                           R"(tensord_served_bytes_total{transport="unix"} 8192)",
                           R"(tensord_served_bytes_total{transport="grpc"} 2048)",  // Sent as bf16.
                           "tensord_decoded_bytes_total 8192", "tensord_held_bytes 8192",
                           "tensord_saved_bytes 0", "tensord_huge_page_bytes 0"}) {
    INFO(std::string(line));
    CHECK(eventually([&] {
      return run({"curl", "-s", "--noproxy", "*", "http://" + address + "/metrics"})
                 .out.find(line) != std::string::npos;
    }));
  }
}

TEST_CASE(
    "the largest checkpoints get metrics, and all that the dashboard and alerts ask for is there") {
  const std::string address = free_address();
  const Served served(vectors(2, 1024), {"--metrics", address, "--metrics-checkpoints", "1"});
  write_sample(served.root / "a \"large\"\none", vectors(4, 1024));
  write_sample(served.root / "third", served.tensors);
  const auto held = served.open("a \"large\"\none").load();
  for (const char* name : {"model", "third"}) served.open(name).load();
  CHECK_FAILS(served.open().get("absent"), tensor_not_found, "absent");
  const std::string text =
      run({"curl", "-s", "--noproxy", "*", "http://" + address + "/metrics"}).out;
  CHECK_SAYS(text, R"(tensord_checkpoint_holders{checkpoint=")" + served.root.path().native() +
                       R"(/a \"large\"\\x0aone",outdated="false"} 1)");
  CHECK_SAYS(text,
             R"x(tensord_checkpoint_cached_bytes{checkpoint="(others)",outdated="false"} 8192)x");
  CHECK(text.find("third") == std::string::npos);

  for (const std::string file : {"alerts.yaml", "dashboard.json"}) {
    const std::string queries = read_file(TENSORD_SOURCE "/deploy/monitoring/" + file);
    for (std::size_t at = 0; (at = queries.find("tensord_", at)) != std::string::npos;) {
      const std::size_t end = queries.find_first_not_of("abcdefghijklmnopqrstuvwxyz_", at);
      CHECK_SAYS(text, '\n' + queries.substr(at, end - at));
      at = end;
    }
  }
}

}  // namespace tensord::test
