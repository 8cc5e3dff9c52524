#pragma once

#include "server/credentials.h"
#include "service/service.h"
#include "store/source/file_source.h"

namespace tensord {

/// Throws if one does not exist. It logs what only the operator may know.
Roots roots_of(const Config& config);

/// The part of the config that can change while the daemon runs. Thread-safe.
class Settings {
 public:
  /// `files` serves the roots, and is null for a daemon on demand.
  Settings(Config config, Service& service, FileSource* files, Credentials& credentials);

  /// Reads the config again, and returns warnings. If it throws, nothing has changed.
  std::vector<std::string> reload();

  /// Takes up tokens and certificates whose files have been renewed.
  void renew_secrets();

 private:
  void apply(const Config& config);
  void replace_roots(Roots roots);

  /// As the daemon started.
  const Config first_;
  Service& service_;
  FileSource* const files_;
  Credentials& credentials_;

  std::mutex mutex_;
  Config current_;
  std::string secrets_trouble_;
};

}  // namespace tensord
