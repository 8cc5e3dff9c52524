// Who is using a shared file, as the kernel knows it.
//
// A hold is a read lock on the byte whose offset is the holder's id, taken on an open description
// made for that holder. The lock lasts while any descriptor or mapping of the description does: in
// a socket's buffer, in a forked child, and no longer than a process that is killed.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "store/os/fd.h"

namespace tensord {

using HolderId = std::int64_t;

/// A read-only descriptor of `file` that counts as a hold by `holder`.
Fd lend(const Fd& file, HolderId holder);

bool is_held(const Fd& file);
std::vector<HolderId> holders(const Fd& file);

using DescribeHolder = std::function<std::string(HolderId)>;

/// The few who hold the most, each with its share as `show` writes it, for a message.
std::string largest_holders(const std::map<HolderId, std::uint64_t>& shares,
                            const DescribeHolder& describe, std::string (*show)(std::uint64_t));

/// An anonymous file of `size` zeros, which can be sealed. `name` shows in /proc/PID/maps.
Fd make_memory_file(const char* name, std::uint64_t size);

/// Forbids every change to a memory file, by anyone and for good.
void seal(const Fd& file);

/// Nothing unless `file` is a sealed memory file.
std::optional<std::uint64_t> sealed_size(const Fd& file);

/// Whether `file` is a sealed memory file of `size` bytes with no holes, which a reader would fill.
bool is_sealed_and_whole(const Fd& file, std::uint64_t size);

}  // namespace tensord
