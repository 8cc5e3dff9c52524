// What the machine itself can do, with nothing of tensord's in the way. Each returns seconds.
#pragma once

#include <cstdint>
#include <string>

#include "tensord/dtype.h"

namespace tensord::test {

/// Maps a cached file, and reads a byte of every page.
double map_and_read(const std::string& path);

/// Takes a cached file for bf16, and writes it as `dtype` into fresh huge pages, on every core.
double copy_to_huge_pages(const std::string& path, DType dtype);

/// Reads a file with O_DIRECT on eight threads, into buffers that are reused.
double read_direct(const std::string& path);

/// Reads a file from start to end on one thread.
double read_sequential(const std::string& path);

/// Sends a cached file from one process to another over loopback TCP, into fresh huge pages.
double send_over_tcp(const std::string& path);

/// One exchange of a small message between two processes on a Unix socket, as a mean.
double unix_round_trip();

}  // namespace tensord::test
