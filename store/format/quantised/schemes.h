// Finds the quantised weights among a checkpoint's entries, and says how each is encoded.
#pragma once

#include "store/format/index.h"

namespace tensord {

/// Whether config.json is worth a look.
bool may_have_codes(std::span<const Entry> entries);

/// By the settings in the index's contents. One that cannot be decoded is there too, with the
/// reason.
std::vector<Weight> find_weights(const Index& index, std::span<const Bytes> files);

/// The weight that has these parts, from the `settings` and `note` of its Encoding on another host.
std::optional<Weight> rebuild_weight(const Index& index, std::span<const std::uint32_t> parts,
                                     std::shared_ptr<const QuantisationSettings> settings,
                                     const std::string& note);

}  // namespace tensord
