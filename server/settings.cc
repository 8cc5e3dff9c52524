#include "server/settings.h"

#include <algorithm>

#include "server/log.h"
#include "store/base/fail.h"
#include "store/base/text.h"

namespace tensord {
namespace {

constexpr auto kReloadable = std::to_array<std::string_view>(
    {"roots", "direct", "cache-size", "pin", "log-level", "token-file", "admin-token-file",
     "tls-cert", "tls-key", "tls-client-ca"});

/// A config is safe only as a whole. Were its tokens taken without these, the port could end up
/// open.
auto guards_of(const Config& config) {
  return std::tuple(config.listen, config.insecure, config.tls_cert.empty(),
                    config.tls_client_ca.empty(), config.on_demand);
}

}  // namespace

Roots roots_of(const Config& config) {
  return {config.roots, [](const std::string& message) { log(Level::warn, message); }};
}

Settings::Settings(Config config, Service& service, FileSource* files, Credentials& credentials)
    : first_(config),
      service_(service),
      files_(files),
      credentials_(credentials),
      current_(std::move(config)) {
  apply(current_);
}

void Settings::apply(const Config& config) {
  set_log_level(config.log_level);
  ledger().set_budget(config.cache_size);
  service_.pins().configure(config.pins);
}

void Settings::replace_roots(Roots roots) {
  const std::shared_ptr<const Roots> before = files_->replace_roots(std::move(roots));
  const std::shared_ptr<const Roots> now = files_->roots();
  const auto is_cut_off = [&](const std::filesystem::path& path) {
    return before->covers(path) && !now->covers(path);
  };
  // A name under a root that stays may be a link into one that has gone.
  service_.store().catalog.revoke([&](const Opened& opened) {
    const Files files = opened.snapshot->files();
    return !files.empty() &&
           (!now->covers(opened.name) || std::ranges::any_of(files, [&](const auto& file) {
             return is_cut_off(std::filesystem::read_symlink(file->descriptor().proc_path()));
           }));
  });
}

std::vector<std::string> Settings::reload() {
  const std::lock_guard lock(mutex_);
  Config config;
  std::optional<Roots> roots;
  try {
    config = read_again(current_);
    if (guards_of(config) != guards_of(first_)) {
      fail(ErrorCode::invalid_argument,
           "only a restart can change listen, insecure or on-demand, or turn TLS or client "
           "certificates on or off");
    }
    roots = roots_of(config);
    credentials_.replace(Secrets::read(config));
  } catch (const std::exception& error) {
    fail(ErrorCode::invalid_argument, "the config is not reloaded: {}", error.what());
  }
  if (files_ != nullptr) replace_roots(std::move(*roots));
  apply(config);
  service_.inheritance().record_names();

  std::vector<std::string> warnings;
  for (const auto& [flag, values] : config.given) {
    if (values != first_.given.at(flag) && std::ranges::count(kReloadable, flag) == 0) {
      warnings.push_back(fmt::format("the new value of {} takes effect at the next restart", flag));
      log(Level::warn, warnings.back());
    }
  }
  current_ = std::move(config);
  log(Level::info, "reloaded the config");
  return warnings;
}

void Settings::renew_secrets() {
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock) return;  // A reload is reading them.
  try {
    if (credentials_.replace(Secrets::read(current_)))
      log(Level::info, "took up renewed tokens or certificates");
    secrets_trouble_.clear();
  } catch (const Error& error) {
    if (std::exchange(secrets_trouble_, error.what()) == error.what()) return;
    log(Level::warn, "going on with the earlier tokens and certificates: " + secrets_trouble_);
  }
}

}  // namespace tensord
