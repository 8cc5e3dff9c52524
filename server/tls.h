#pragma once

#include "server/config.h"

namespace tensord {

/// Throws unless the files of --tls-cert, --tls-key and --tls-client-ca can be used together. gRPC
/// would only fail each handshake.
void check_certificates(const Config& config);

}  // namespace tensord
