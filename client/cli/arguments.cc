#include "client/cli/arguments.h"

#include <fmt/core.h>

#include <CLI/CLI.hpp>

#include "proto/address.h"
#include "store/base/suggest.h"
#include "store/base/text.h"

namespace tensord::cli {
namespace {

using namespace std::string_view_literals;

constexpr const char* kExamples = R"(Examples:
  tensorctl run -- gunicorn app:app
  tensorctl ls
  tensorctl ls smollm2 'model.layers.0.*'
  tensorctl get smollm2 model.norm.weight --slice 0:8 --dtype f32
  tensorctl warm smollm2 --dtype f32
  tensorctl --endpoint embedded: export model.pt -o model.safetensors

"tensorctl COMMAND --help" describes a command.)";

/// An option whose text `read` parses, so that its errors are wrong usage.
void add_parsed(CLI::App& app, const char* flag, const char* type, const char* help,
                const std::function<void(const std::string&)>& read) {
  const auto parse = [=](const std::string& text) {
    try {
      read(text);
    } catch (const Error& error) {
      throw CLI::ValidationError(flag, error.what());
    }
  };
  app.add_option_function<std::string>(flag, parse, help)->option_text(type);
}

class Parser {
 public:
  Parser() {
    app_.get_formatter()->column_width(28);
    app_.footer(kExamples);
    app_.set_version_flag("--version", "tensorctl " TENSORD_VERSION);
    app_.require_subcommand(1);
    app_.fallthrough();
    app_.failure_message([](const CLI::App*, const CLI::Error& error) {
      return "tensorctl: " + printable(error.what()) + "\nRun with --help for the usage.\n";
    });
    add_connection_options();
    add_commands();
  }

  Arguments parse(int argc, char** argv) && {
    // What follows "run --" is the program's own, and CLI11 would interpret some of it.
    char** const end = argv + argc;
    char** const command = std::find_if(argv + 1, end, [&](const char* word) {
      return std::ranges::count(app_.get_subcommands({}), word, &CLI::App::get_name) > 0;
    });
    char** const dashes =
        command != end && *command == "run"sv ? std::find(command, end, "--"sv) : end;
    try {
      app_.parse(static_cast<int>(dashes - argv), argv);
      if (arguments_.command == warm || arguments_.command == pin) split_checkpoint();
      if (run_->parsed()) {
        std::vector<std::string>& program = arguments_.program = run_->remaining();
        program.insert(program.end(), program.empty() && dashes != end ? dashes + 1 : dashes, end);
        if (program.empty()) throw CLI::RequiredError("COMMAND");
      }
    } catch (const CLI::RequiredError& error) {
      const bool is_unknown = app_.get_subcommands().empty() && !app_.remaining().empty();
      app_.exit(CLI::Error("", is_unknown ? no_command(app_.remaining()[0]) : error.what(), 2));
      std::exit(2);
    } catch (const CLI::ParseError& error) {
      std::exit(app_.exit(error) == 0 ? 0 : 2);
    }
    if (wait_seconds_) {
      arguments_.connect.wait = std::chrono::milliseconds(std::llround(*wait_seconds_ * 1000));
    }
    return std::move(arguments_);
  }

 private:
  std::string no_command(const std::string& word) {
    Suggestions nearest(word);
    for (const CLI::App* command : app_.get_subcommands({})) nearest.consider(command->get_name());
    return fmt::format("no command {}. The nearest: {}", quote(word), nearest.text());
  }

  /// For the commands that take CKPT:DTYPE, as the daemon's --preload does.
  void split_checkpoint() {
    const auto [checkpoint, dtype] = split_dtype(arguments_.checkpoint);
    if (dtype && arguments_.filter.dtype.value_or(*dtype) != *dtype) {
      throw CLI::ValidationError("--dtype",
                                 "it differs from the dtype after the checkpoint's name");
    }
    arguments_.checkpoint = checkpoint;
    if (dtype) arguments_.filter.dtype = dtype;
  }

  void add_shards(CLI::App& command) {
    const auto add_rule = [this](const std::vector<std::string>& rules) {
      for (const std::string& rule : rules) {
        const std::size_t sign = rule.rfind('=');
        Shard shard{};
        if (sign == std::string::npos ||
            !CLI::detail::lexical_cast(rule.substr(sign + 1), shard.dim)) {
          throw CLI::ValidationError("--shard",
                                     quote(rule) + " is not GLOB=DIM, such as '*.q_proj.*=0'");
        }
        arguments_.filter.shards.push_back({rule.substr(0, sign), shard});
      }
    };
    CLI::Option* rules = command.add_option_function<std::vector<std::string>>(
        "--shard", add_rule, "Split the tensors that match along that dimension");
    CLI::Option* ranks =
        command.add_option("--world-size", arguments_.world_size, "Into so many shards");
    CLI::Option* rank =
        command.add_option("--rank", arguments_.ranks, "Only this rank's (default: all)");
    rules->option_text("GLOB=DIM")->allow_extra_args(false)->needs(ranks);
    ranks->option_text("N")->check(CLI::Range(1, 65'536))->needs(rules);
    rank->option_text("R")->allow_extra_args(false)->needs(ranks);
  }

  void add_connection_options() {
    ConnectOptions& connect = arguments_.connect;
    const auto add = [&](const char* flag, auto& value, const char* type, const char* help) {
      return app_.add_option(flag, value, help)->option_text(type);
    };
    add("--endpoint", connect.endpoint, "E",
        "unix:FILE, grpc://HOST:PORT, grpcs://HOST:PORT or embedded: (default: $TENSORD_ENDPOINT, "
        "else the local daemon)");
    add("--token-file", connect.token_file, "FILE", "The token to bring over gRPC");
    add("--tls-ca", connect.tls_ca, "FILE", "The CA that signed the daemon's certificate");
    add("--tls-cert", connect.tls_cert, "FILE", "A client certificate");
    add("--tls-key", connect.tls_key, "FILE", "Its private key");
    add("--wait", wait_seconds_, "SECONDS",
        "Wait this long for a daemon that is starting (default: $TENSORD_WAIT)")
        ->check(CLI::Range(0.0, 1e9));
    add("--timeout", arguments_.timeout_seconds, "SECONDS", "Give up after this long")
        ->check(CLI::Range(0.0, 1e9));
    app_.add_flag("--json", arguments_.json, "Print JSON");
  }

  CLI::App& add(const char* name, Command command, const char* help, const std::string& example) {
    CLI::App& added = *app_.add_subcommand(name, help);
    added.footer("Example:\n  tensorctl " + example);
    added.callback([this, command] { arguments_.command = command; });
    return added;
  }

  CLI::Option& add_checkpoint(CLI::App& command) {
    command
        .add_option("--variant", arguments_.variant, "Which of a folder's weights, such as fp16")
        ->option_text("NAME");
    return *command
                .add_option("CKPT", arguments_.checkpoint,
                            "A file, shard index or model folder under a root, an alias, or a "
                            "Hugging Face id")
                ->type_name("");
  }

  void add_dtype(CLI::App& command) {
    add_parsed(command, "--dtype", "D", "f32, f16 or bf16 (default: as stored)",
               [this](const std::string& text) { arguments_.filter.dtype = parse_dtype(text); });
  }

  void add_cast(CLI::App& command) {
    add_dtype(command);
    command.add_flag_callback(
        "--unscaled", [this] { arguments_.filter.scaled = false; },
        "Cast a quantised weight's codes, without its scales");
  }

  void add_filter(CLI::App& command) {
    add_checkpoint(command).required();
    add_cast(command);
    command.add_option("--include", arguments_.filter.include, "Only the tensors that match")
        ->option_text("GLOB")
        ->allow_extra_args(false);
    command.add_option("--exclude", arguments_.filter.exclude, "Not the tensors that match")
        ->option_text("GLOB")
        ->allow_extra_args(false);
  }

  void add_commands() {
    run_ = &add("run", nullptr, "Run a command whose Python processes share their models' weights",
                "run -- gunicorn --workers 8 app:app");
    run_->add_flag("--share-gpu", arguments_.share_gpu,
                   "Share weights on GPUs too, read-only (experimental)");
    run_->prefix_command()->fallthrough(false);

    add("files", list_files, "Show the versions that are open or in the cache", "files");

    CLI::App& ls = add("ls", list, "List the checkpoints under the roots, or the tensors of one",
                       "ls smollm2 '*.q_proj.weight'");
    add_checkpoint(ls);
    ls.add_option("GLOB", arguments_.name, "Only the names that match")->type_name("");

    CLI::App& one = add("get", get, "Preview a tensor, or save it",
                        "get smollm2 model.embed_tokens.weight --slice '0:4,::2' -o rows.npy");
    add_checkpoint(one).required();
    one.add_option("NAME", arguments_.name, "The tensor")->required()->type_name("");
    add_cast(one);
    add_parsed(one, "--slice", "S", "NumPy's basic indexing, such as '0:4,::2'",
               [this](const std::string& text) { arguments_.slice = parse_slice(text); });
    one.add_option("--at", arguments_.version, "Fail unless the checkpoint has this version")
        ->option_text("VERSION");
    one.add_option("-o,--output", arguments_.output, "Save it as a NumPy file")
        ->option_text("FILE.npy")
        ->excludes(one.add_flag("--raw", arguments_.raw,
                                "Write its little-endian, row-major bytes to standard output"));

    CLI::App& keep = add("load", load, "Keep a checkpoint open, and give it an alias",
                         "load llama/step-9000 --as llama-latest");
    add_checkpoint(keep).required();
    keep.add_option("--as,--alias", arguments_.name, "Another name for it")->option_text("ALIAS");

    add_checkpoint(
        add("unload", unload, "Undo load, and free what no worker holds", "unload smollm2"))
        .required();
    CLI::App& build =
        add("warm", warm, "Build a checkpoint's tensors ahead of its workers", "warm smollm2:f32");
    add_filter(build);
    add_shards(build);
    CLI::App& fix = add("pin", pin, "Build them, and keep them for whatever version the name has",
                        "pin smollm2 --dtype f32");
    add_checkpoint(fix).required();
    add_dtype(fix);
    add_checkpoint(add("unpin", unpin, "Undo pin", "unpin smollm2")).required();
    add_checkpoint(add("evict", evict, "Free what no worker holds, of one checkpoint or of all",
                       "evict smollm2"));
    add_checkpoint(add("verify", verify, "Read a checkpoint whole, and print each tensor's SHA-256",
                       "verify model.pt"))
        .required();

    CLI::App& save = add("export", export_checkpoint, "Write a checkpoint as one safetensors file",
                         "export model.gguf -o model.safetensors --dtype bf16");
    add_filter(save);
    save.add_option("-o,--output", arguments_.output, "The file to write")
        ->required()
        ->option_text("FILE");

    add("clients", list_clients, "Show who is connected, and what each holds", "clients");
    add("reload", reload, "Have the daemon read its config again", "reload");
    add("stats", show_stats, "Show the cache's size, hits and savings", "stats --json");
  }

  CLI::App app_{"Inspects and manages a tensord daemon.", "tensorctl"};
  Arguments arguments_;
  std::optional<double> wait_seconds_;
  CLI::App* run_ = nullptr;
};

}  // namespace

Arguments parse_arguments(int argc, char** argv) { return Parser().parse(argc, argv); }

}  // namespace tensord::cli
