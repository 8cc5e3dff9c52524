#include "tensord/client.h"

#include <charconv>
#include <cmath>
#include <cstdlib>
#include <filesystem>
#include <set>

#include "client/checkpoint_state.h"
#include "client/naming.h"
#include "store/base/fail.h"
#include "store/base/suggest.h"
#include "store/base/text.h"
#include "store/format/file_name.h"

namespace tensord {
namespace {

std::chrono::milliseconds parse_wait(std::string_view text) {
  double seconds = -1;
  const char* end = text.data() + text.size();
  if (std::from_chars(text.data(), end, seconds).ptr != end || !(seconds >= 0)) {
    fail(ErrorCode::invalid_argument, "TENSORD_WAIT is a number of seconds, such as 30, not {}",
         quote(text));
  }
  constexpr double kDecades = 1e9;
  return std::chrono::milliseconds(std::llround(std::min(seconds, kDecades) * 1000));
}

ConnectOptions with_environment(ConnectOptions options) {
  const auto fill = [](std::string& value, const char* variable) {
    const char* set = std::getenv(variable);
    if (value.empty() && set != nullptr) value = set;
  };
  fill(options.endpoint, "TENSORD_ENDPOINT");
  fill(options.token_file, "TENSORD_TOKEN_FILE");
  fill(options.tls_ca, "TENSORD_TLS_CA");
  fill(options.tls_cert, "TENSORD_TLS_CERT");
  fill(options.tls_key, "TENSORD_TLS_KEY");
  std::string wait;
  fill(wait, "TENSORD_WAIT");
  if (!options.wait && !wait.empty()) options.wait = parse_wait(trim(wait));
  return options;
}

/// The daemon's few names that are nearest to `name`. Empty if it has none, or is slow to list
/// them.
std::string nearest_names(Link& link, const std::string& name, CallOptions call) try {
  const auto soon = std::chrono::steady_clock::now() + std::chrono::seconds(1);
  call.deadline = std::min(call.deadline.value_or(soon), soon);
  std::set<std::string> names;
  for (const std::filesystem::path each : link.list_checkpoints({}, call)) {
    // A model is usually named by its folder.
    const bool by_folder = each.has_parent_path() && has_checkpoint_extension(each.filename()) &&
                           !has_checkpoint_extension(name);
    names.insert(by_folder ? each.parent_path() : each);
  }
  Suggestions nearest(name);
  for (const std::string& each : names) nearest.consider(each);
  return nearest.text();
} catch (const Error&) {
  return "";
}

/// As with_daemons_name.
void with_suggestions(Link& link, const std::string& name, const CallOptions& call,
                      const std::function<void(const std::string&)>& action) try {
  with_daemons_name(name, action);
} catch (const Error& error) {
  if (error.code() != ErrorCode::checkpoint_not_found) throw;
  const std::string nearest = nearest_names(link, name, call);
  if (nearest.empty()) throw;
  fail(error.code(), "{} The nearest names: {}", error.what(), nearest);
}

template <typename Reply, typename Request>
Reply ask_about(Link& link, Method method, Request request, const std::string& checkpoint,
                const CallOptions& call) {
  Reply reply;
  with_suggestions(link, checkpoint, call, [&](const std::string& name) {
    request.set_checkpoint(name);
    reply = link.ask<Reply>(method, request, call);
  });
  return reply;
}

}  // namespace

Client Client::connect(const ConnectOptions& options, const CallOptions& call) {
  Client client(std::make_shared<Link>(with_environment(options)));
  client.link_->ask<v1::Empty>(Method::ping, v1::Empty(), call);
  return client;
}

const ConnectOptions& Client::options() const { return link_->options(); }

Checkpoint Client::open(const std::string& checkpoint, const OpenOptions& options) const {
  v1::OpenRequest request;
  request.set_version(checked_text(options.version));
  request.set_variant(checked_text(options.variant));
  std::shared_ptr<Hold> hold;
  with_suggestions(*link_, checkpoint, options.call, [&](const std::string& name) {
    request.set_checkpoint(name);
    hold = link_->hold(request, options.call);
  });
  return Checkpoint(std::make_shared<Checkpoint::State>(link_, std::move(hold)));
}

std::vector<std::string> Client::checkpoints(const CallOptions& call) const {
  return link_->list_checkpoints({}, call);
}

std::vector<LoadedFile> Client::files(const CallOptions& call) const {
  std::vector<LoadedFile> all;
  link_->call<v1::ListFilesReply>(
      Method::list_files, v1::Empty(), call,
      [&](const auto& reply) {
        for (const auto& file : reply.files()) {
          all.push_back({file.checkpoint(),
                         file.version(),
                         file.format(),
                         {file.aliases().begin(), file.aliases().end()},
                         file.size(),
                         file.tensors(),
                         file.resident(),
                         file.decoded(),
                         file.clients(),
                         file.hub_id(),
                         file.outdated(),
                         {file.pins().begin(), file.pins().end()}});
        }
      },
      [&] { all.clear(); });
  return all;
}

std::vector<Statistic> Client::stats(const CallOptions& call) const {
  const auto reply = link_->ask<v1::StatsReply>(Method::get_stats, v1::Empty(), call);
  std::vector<Statistic> all;
  for (const auto& stat : reply.stats()) all.push_back({stat.name(), stat.value()});
  return all;
}

Checkpoint Client::load(const std::string& checkpoint, const std::string& alias,
                        const CallOptions& call) const {
  v1::LoadRequest request;
  request.set_alias(checked_text(alias));
  const auto reply = ask_about<v1::OpenReply>(*link_, Method::load, request, checkpoint, call);
  return open(reply.checkpoint(), {.call = call});
}

std::uint64_t Client::unload(const std::string& checkpoint, const CallOptions& call) const {
  return ask_about<v1::Freed>(*link_, Method::unload, v1::CheckpointRef(), checkpoint, call)
      .bytes();
}

std::uint64_t Client::evict(const std::string& checkpoint, const CallOptions& call) const {
  return ask_about<v1::Freed>(*link_, Method::evict, v1::CheckpointRef(), checkpoint, call).bytes();
}

std::uint64_t Client::pin(const std::string& checkpoint, std::optional<DType> dtype,
                          const CallOptions& call) const {
  v1::PinRequest request;
  if (dtype) request.mutable_dtype()->assign(to_string(*dtype));
  return ask_about<v1::Progress>(*link_, Method::pin, request, checkpoint, call).total();
}

void Client::unpin(const std::string& checkpoint, const CallOptions& call) const {
  ask_about<v1::Empty>(*link_, Method::unpin, v1::CheckpointRef(), checkpoint, call);
}

std::vector<std::string> Client::reload(const CallOptions& call) const {
  const auto reply = link_->ask<v1::ReloadReply>(Method::reload, v1::Empty(), call);
  return {reply.warnings().begin(), reply.warnings().end()};
}

std::vector<ClientInfo> Client::clients(const CallOptions& call) const {
  std::vector<ClientInfo> all;
  link_->call<v1::ListClientsReply>(
      Method::list_clients, v1::Empty(), call,
      [&](const auto& reply) {
        for (const auto& client : reply.clients()) {
          all.push_back({client.name(), client.transport(), client.pid(), client.connections(),
                         client.requests(), client.served(), client.held(), client.command()});
          for (const auto& each : client.holdings()) {
            all.back().holdings.push_back({each.checkpoint(),
                                           each.version(),
                                           each.outdated(),
                                           {each.dtypes().begin(), each.dtypes().end()},
                                           each.bytes()});
          }
        }
      },
      [&] { all.clear(); });
  return all;
}

}  // namespace tensord
