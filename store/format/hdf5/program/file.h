#pragma once

#include <optional>
#include <string>

#include "store/format/hdf5/program/handle.h"
#include "store/format/region.h"

namespace tensord::hdf5 {

/// Opens the HDF5 file in `region`, through a driver that can open nothing else.
Handle open_file(const Region& region);

/// The attribute's value, if the object has it and it is one string of a modest length.
std::optional<std::string> text_attribute(hid_t object, const char* name);

}  // namespace tensord::hdf5
