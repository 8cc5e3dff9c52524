#pragma once

#include <string>

#include "tensord/client.h"

namespace tensord::cli {

struct Context;
using Command = void (*)(const Context&);

/// The command line. A command reads only the fields that it has flags for.
struct Arguments {
  Command command = nullptr;
  ConnectOptions connect;
  double timeout_seconds = 0;
  bool json = false;

  std::string checkpoint;
  std::string variant;
  std::string version;
  /// A tensor's name, a glob or an alias.
  std::string name;
  Slice slice;
  /// Its dtype is also that of a single get.
  Filter filter;
  /// For the shards of the filter. With no ranks, all of them.
  std::int64_t world_size = 1;
  std::vector<std::int64_t> ranks;
  std::string output;
  bool raw = false;
  /// Set for "run" alone, which has no `command`: the program and its arguments.
  std::vector<std::string> program;
  bool share_gpu = false;
};

/// Exits after --help, --version or wrong usage.
Arguments parse_arguments(int argc, char** argv);

// inspect.cc
void list(const Context& context);
void list_files(const Context& context);
void list_clients(const Context& context);
void show_stats(const Context& context);

// manage.cc
void load(const Context& context);
void unload(const Context& context);
void warm(const Context& context);
void evict(const Context& context);
void pin(const Context& context);
void unpin(const Context& context);
void reload(const Context& context);

// run.cc
[[noreturn]] void run_patched(const Arguments& arguments);

// get.cc
void get(const Context& context);

// transfer.cc
void export_checkpoint(const Context& context);
void verify(const Context& context);

}  // namespace tensord::cli
