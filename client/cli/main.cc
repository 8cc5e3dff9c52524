#include <fmt/core.h>

#include <filesystem>

#include "client/cli/commands.h"
#include "store/tensor/fail.h"
#include "store/tensor/text.h"

namespace tensord::cli {

Checkpoint Context::open() const {
  const OpenOptions options{arguments.version, call};
  try {
    return client.open(arguments.checkpoint, options);
  } catch (const Error& error) {
    // In a shell, a path that the roots do not know is likely meant from the working folder.
    const std::filesystem::path path = arguments.checkpoint;
    std::error_code ignored;
    if (!is_absent(error) || path.is_absolute() || !std::filesystem::exists(path, ignored)) throw;
    return client.open(std::filesystem::absolute(path), options);
  }
}

void Context::report(const Json& json, const std::string& text) const {
  arguments.json ? print(json) : fmt::print("{}\n", text);
}

// Escaping all but ASCII keeps control characters in names away from the terminal.
void print(const Json& json) {
  fmt::print("{}\n", json.dump(-1, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace));
}

Json to_json(const TensorInfo& tensor) {
  Json json{{"name", tensor.name}, {"dtype", to_string(tensor.dtype)}, {"shape", tensor.shape}};
  if (!tensor.alias_of.empty()) json["alias_of"] = tensor.alias_of;
  return json;
}

Json to_json(const std::vector<Skipped>& skipped) {
  Json all = Json::array();
  for (const Skipped& entry : skipped)
    all.push_back({{"name", entry.name}, {"reason", entry.reason}});
  return all;
}

void warn_of_skipped(const std::vector<Skipped>& skipped) {
  for (const Skipped& entry : skipped) {
    fmt::print(stderr, "skipped {}: {}\n", quote(entry.name), printable(entry.reason));
  }
}

namespace {

void run(const Arguments& arguments) {
  CallOptions call;
  if (arguments.timeout_seconds > 0) {
    call.deadline = std::chrono::steady_clock::now() +
                    std::chrono::microseconds(std::llround(arguments.timeout_seconds * 1e6));
  }
  arguments.command({arguments, Client::connect(arguments.connect, call), call});
  if (std::fflush(stdout) != 0) fail_system("cannot write the output");
}

}  // namespace
}  // namespace tensord::cli

int main(int argc, char** argv) {
  try {
    tensord::cli::run(tensord::cli::parse_arguments(argc, argv));
  } catch (const std::exception& error) {
    fmt::print(stderr, "tensorctl: {}\n", tensord::printable(error.what()));
    return 1;
  }
  return 0;
}
