#pragma once

#include "client/link.h"
#include "store/format/index.h"

namespace tensord {

/// The index of a checkpoint at another daemon, from that daemon's listing.
Index index_of(const std::string& format, const Listing& listing,
               const std::map<std::string, std::string>& metadata);

}  // namespace tensord
