// The weights and constants in an archive of torch.export.save (.pt2).
#pragma once

#include <string>

#include "store/format/index.h"

namespace tensord {

class Zip;

/// For an archive whose members' names start with `root`.
Contents read_exported(const Zip& zip, const std::string& root);

}  // namespace tensord
