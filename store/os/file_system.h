// What kind of file system a file is on, and which one.
#pragma once

#include <string>

#include "store/os/fd.h"

namespace tensord {

/// Whether other hosts can write to the file without this kernel's knowing.
bool is_on_network(const Fd& file);

/// Text that differs between any two file systems on which one inode number and one set of times
/// could stand for different bytes. It is the same in every process until the file system is
/// unmounted, and for a network volume it is the same on every host.
std::string file_system_identity(const Fd& file);

}  // namespace tensord
