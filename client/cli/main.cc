#include <fmt/core.h>

#include <cmath>

#include "client/cli/commands.h"
#include "store/base/fail.h"
#include "store/base/text.h"

namespace tensord::cli {

namespace {

void run(const Arguments& arguments) {
  if (!arguments.program.empty()) run_patched(arguments);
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
