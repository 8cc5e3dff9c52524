#include "server/credentials.h"

#include <fcntl.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <unistd.h>

#include "proto/address.h"
#include "store/base/fail.h"
#include "store/base/text.h"
#include "store/os/holds.h"

namespace tensord {
namespace {

Fd file_with(const std::string& text) {
  Fd file = make_memory_file("pem", 0);
  write_all(file.get(), std::as_bytes(std::span(text)), "cannot copy a certificate");
  return file;
}

/// OpenSSL skips a byte-order mark only at the start of a file.
std::string read_pem(const std::string& path) { return std::string(trim(read_file(path))) + '\n'; }

void check_certificates(const Secrets& secrets, const Config& config) {
  const std::unique_ptr<SSL_CTX, decltype(&SSL_CTX_free)> context(SSL_CTX_new(TLS_method()),
                                                                  SSL_CTX_free);
  if (!context) throw std::bad_alloc();
  // For a key with a passphrase, OpenSSL would ask at the terminal.
  SSL_CTX_set_default_passwd_cb(context.get(), [](char*, int, int, void*) { return 0; });
  const auto require = [](int result, const std::string& path, std::string_view what) {
    ERR_clear_error();
    if (result != 1) fail(ErrorCode::invalid_argument, "{} is not {} in PEM", quote(path), what);
  };
  const Fd identity = file_with(secrets.identity);
  require(SSL_CTX_use_certificate_chain_file(context.get(), identity.proc_path().c_str()),
          config.tls_cert, "a certificate");
  SSL_CTX_use_PrivateKey_file(context.get(), identity.proc_path().c_str(), SSL_FILETYPE_PEM);
  require(SSL_CTX_check_private_key(context.get()), config.tls_key,
          "that certificate's key, without a passphrase,");
  if (config.tls_client_ca.empty()) return;
  require(SSL_CTX_load_verify_locations(context.get(),
                                        file_with(secrets.client_ca).proc_path().c_str(), nullptr),
          config.tls_client_ca, "a certificate");
}

}  // namespace

Secrets Secrets::read(const Config& config) {
  Secrets secrets;
  if (config.listen.empty()) return secrets;
  if (!config.token_file.empty()) secrets.token = read_token(config.token_file);
  if (!config.admin_token_file.empty()) secrets.admin_token = read_token(config.admin_token_file);
  if (config.tls_cert.empty()) return secrets;
  secrets.identity = read_pem(config.tls_cert) + read_pem(config.tls_key);
  if (!config.tls_client_ca.empty()) secrets.client_ca = read_pem(config.tls_client_ca);
  check_certificates(secrets, config);
  return secrets;
}

Credentials::Credentials(Secrets secrets)
    : identity_file_(file_with(secrets.identity)),
      client_ca_file_(file_with(secrets.client_ca)),
      secrets_(std::make_shared<Secrets>(std::move(secrets))) {}

std::shared_ptr<const Secrets> Credentials::secrets() const {
  const std::lock_guard lock(mutex_);
  return secrets_;
}

bool Credentials::replace(Secrets secrets) {
  const std::lock_guard lock(mutex_);
  if (secrets == *secrets_) return false;
  const Fd identity = file_with(secrets.identity);
  const Fd client_ca = file_with(secrets.client_ca);
  if (dup3(identity.get(), identity_file_.get(), O_CLOEXEC) < 0 ||
      dup3(client_ca.get(), client_ca_file_.get(), O_CLOEXEC) < 0) {
    fail_system("cannot replace the certificates");
  }
  secrets_ = std::make_shared<Secrets>(std::move(secrets));
  return true;
}

}  // namespace tensord
