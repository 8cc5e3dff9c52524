// Starts and talks to tensord-hdf5, the helper process that runs libhdf5 so that a crash in that
// library cannot harm a daemon or a worker.
//
// A helper serves one request at a time, for any file. Between requests it waits on the shelf
// (store/format/shelf.h), which ends it after a few seconds. One that has failed in any way is
// never used again.
#pragma once

#include <functional>
#include <span>
#include <string_view>

#include "store/format/hdf5/wire.h"

namespace tensord::hdf5 {

using OnReply = std::function<void(Kind kind, std::string_view payload)>;

/// Calls `visit` with each `dataset`, `skipped` and `attribute` reply about the file.
void list_file(int descriptor, const Place& place, const OnReply& visit);

/// Fills `out` with a box of a dataset. It chooses the size of the cache itself.
void read_box(int descriptor, Query query, const Chunking& chunking, std::span<std::byte> out);

}  // namespace tensord::hdf5
