// What the machine itself can do, with nothing of tensord's in the way. Each returns seconds.
// A `checkpoint` is a file, or a folder whose files are taken in the order of their names.
#pragma once

#include <cstdint>
#include <string>

#include "tensord/dtype.h"

namespace tensord::test {

/// Maps a cached file, and reads a byte of every page.
double map_and_read(const std::string& path);

/// Takes cached files for bf16, and writes them as `dtype` into fresh huge pages, on every core.
double copy_to_huge_pages(const std::string& checkpoint, DType dtype);

/// Reads with O_DIRECT on eight threads, into buffers that are reused.
double read_direct(const std::string& checkpoint);

/// Reads with O_DIRECT into fresh huge pages, `step` bytes at a time on each thread.
double read_to_huge_pages(const std::string& checkpoint, unsigned threads, std::uint64_t step);

/// Reads from start to end on one thread.
double read_sequential(const std::string& checkpoint);

/// Sends a cached file from one process to another over loopback TCP, into fresh huge pages.
double send_over_tcp(const std::string& path);

/// One exchange of a small message between two processes on a Unix socket, as a mean.
double unix_round_trip();

}  // namespace tensord::test
