#pragma once

#include <functional>
#include <string>

#include "store/format/hdf5/program/handle.h"
#include "store/format/hdf5/wire.h"

namespace tensord::hdf5 {

using Emit = std::function<void(Kind kind, const std::string& payload)>;

/// Emits the root's string attributes, then each dataset in order of name, depth first.
void list_contents(hid_t file, const Emit& emit);

}  // namespace tensord::hdf5
