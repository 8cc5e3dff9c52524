#include "server/tls.h"

#include <openssl/err.h>
#include <openssl/ssl.h>

#include <memory>

#include "store/base/fail.h"
#include "store/base/text.h"

namespace tensord {

void check_certificates(const Config& config) {
  const std::unique_ptr<SSL_CTX, decltype(&SSL_CTX_free)> context(SSL_CTX_new(TLS_method()),
                                                                  SSL_CTX_free);
  if (!context) throw std::bad_alloc();
  // For a key with a passphrase, OpenSSL would ask at the terminal.
  SSL_CTX_set_default_passwd_cb(context.get(), [](char*, int, int, void*) { return 0; });
  const auto require = [](int result, const std::string& path, std::string_view what) {
    ERR_clear_error();
    if (result == 1) return;
    read_file(path);  // It names the cause, if the file cannot be read.
    fail(ErrorCode::invalid_argument, "{} is not {} in PEM", quote(path), what);
  };
  require(SSL_CTX_use_certificate_chain_file(context.get(), config.tls_cert.c_str()),
          config.tls_cert, "a certificate");
  SSL_CTX_use_PrivateKey_file(context.get(), config.tls_key.c_str(), SSL_FILETYPE_PEM);
  require(SSL_CTX_check_private_key(context.get()), config.tls_key,
          "that certificate's key, without a passphrase,");
  if (config.tls_client_ca.empty()) return;
  require(SSL_CTX_load_verify_locations(context.get(), config.tls_client_ca.c_str(), nullptr),
          config.tls_client_ca, "a certificate");
}

}  // namespace tensord
