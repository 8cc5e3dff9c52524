#pragma once

#include <mutex>

#include "server/config.h"

namespace tensord {

/// What the files of the tokens and the certificates hold, checked. Empty where there is no file.
struct Secrets {
  /// Throws if one cannot be used. gRPC would only fail each handshake.
  static Secrets read(const Config& config);

  bool operator==(const Secrets&) const = default;

  std::string token;
  std::string admin_token;
  /// The certificates and then their key, in PEM.
  std::string identity;
  std::string client_ca;
};

/// The secrets that are in force. Thread-safe.
class Credentials {
 public:
  explicit Credentials(Secrets secrets);

  std::shared_ptr<const Secrets> secrets() const;

  /// Returns whether they differ from the last.
  bool replace(Secrets secrets);

  /// gRPC takes new certificates only from files, which it reads each second. It is given these,
  /// which change at one stroke and only to what has been checked.
  std::string identity_path() const { return identity_file_.proc_path(); }
  std::string client_ca_path() const { return client_ca_file_.proc_path(); }

 private:
  const Fd identity_file_;
  const Fd client_ca_file_;
  mutable std::mutex mutex_;
  std::shared_ptr<const Secrets> secrets_;
};

}  // namespace tensord
