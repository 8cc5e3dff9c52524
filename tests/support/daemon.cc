#include "tests/support/daemon.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>

namespace tensord::test {

std::string program(const std::string& name) { return TENSORD_BIN "/" + name; }

std::string free_address() {
  const Fd probe(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0), "cannot create a socket");
  sockaddr_in address{AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {}};
  socklen_t size = sizeof(address);
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  require(bind(probe.get(), generic, size) == 0 && getsockname(probe.get(), generic, &size) == 0,
          "a port is free");
  return "127.0.0.1:" + std::to_string(ntohs(address.sin_port));
}

void Keeper::start() {
  std::filesystem::remove(socket());
  process_.emplace([&] {
    require(std::freopen((folder_ / "log").c_str(), "w", stderr) != nullptr, "it has a log");
    exec({program("tensord-keeper"), socket()});
  });
  const auto is_ready = [&] {
    return std::filesystem::exists(socket()) &&
           read_file(folder_ / "log").find("ready") != std::string::npos;
  };
  require(eventually(is_ready), "the keeper starts");
}

Daemon::Daemon(Words arguments, Options options)
    : command_(std::move(arguments)), prepare_(std::move(options.prepare)) {
  std::filesystem::permissions(folder_.path(), std::filesystem::perms::all);
  const bool is_guarded = std::ranges::any_of(command_, [](const std::string& word) {
    return word == "--token-file" || word == "--tls-client-ca";
  });
  command_.insert(command_.begin(), {program("tensord"), "--socket", socket()});
  if (options.grpc && kHasGrpc) {
    address_ = free_address();
    command_.insert(command_.end(), {"--listen", address_});
    if (!is_guarded) command_.emplace_back("--insecure");
  }
  start();
}

void Daemon::start() {
  process_.reset();
  const Fd file(open((folder_ / "log").c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600),
                "cannot create the log");
  process_.emplace([&] {
    dup2(file.get(), STDERR_FILENO);
    exec(command_, prepare_);
  });
  const auto is_ready = [&] { return log().find("ready on") != std::string::npos; };
  eventually([&] { return is_ready() || !is_running(); }, std::chrono::minutes(2));
  require(is_ready(), "the daemon starts: " + log());
}

std::uint64_t Daemon::stat(const std::string& name) const {
  const std::vector<Statistic> all = connect().stats();
  const auto found = std::ranges::find(all, name, &Statistic::name);
  require(found != all.end(), "the daemon counts " + name);
  return found->value;
}

Output Daemon::ctl(Words arguments) const {
  arguments.insert(arguments.begin(), {program("tensorctl"), "--endpoint", local()});
  return run(arguments);
}

}  // namespace tensord::test
