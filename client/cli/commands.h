#pragma once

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

  Checkpoint open() const;

  /// Throws if a pattern of the command line matches nothing, which is usually a slip.
  void check_globs(const Checkpoint& checkpoint) const;

  /// Prints `json` under --json, and `text` otherwise.
  void report(const Json& json, const std::string& text) const;
};

/// Throws unless `glob` matches the name of a tensor or of a skipped entry.
void check_glob(const std::string& glob, const Checkpoint& checkpoint, const CallOptions& call);

void print(const Json& json);
Json to_json(const TensorInfo& tensor);
Json to_json(const std::vector<Skipped>& skipped);

/// Says on standard error which entries the checkpoint cannot serve.
void warn_of_skipped(const std::vector<Skipped>& skipped);

}  // namespace tensord::cli
