#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>
#include <string>

#include "client/cli/arguments.h"
#include "store/base/fail.h"

namespace tensord::cli {

using Json = nlohmann::ordered_json;

/// A command under way.
struct Context {
  const Arguments& arguments;
  Client client;
  CallOptions call;

  /// Returns action(name), for the checkpoint that the command names.
  template <typename Action>
  auto with_checkpoint(const Action& action) const {
    try {
      return action(arguments.checkpoint);
    } catch (const Error& error) {
      // If the daemon does not know a relative path, try it from the working folder, which is what
      // a user in a shell probably means.
      const std::filesystem::path path = arguments.checkpoint;
      std::error_code ignored;
      if (!is_absent(error) || path.is_absolute() || !std::filesystem::exists(path, ignored)) throw;
      return action(std::filesystem::absolute(path).native());
    }
  }

  Checkpoint open() const;

  /// Prints `json` under --json, and `text` otherwise.
  void report(const Json& json, const std::string& text) const;
};

void print(const Json& json);
Json to_json(const TensorInfo& tensor);
Json to_json(const std::vector<Skipped>& skipped);

/// Says on standard error which entries the checkpoint cannot serve.
void warn_of_skipped(const std::vector<Skipped>& skipped);

}  // namespace tensord::cli
