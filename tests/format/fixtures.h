// The files that make_fixtures.py wrote, and the means to write others by hand.
#pragma once

#include <string>
#include <string_view>

#include "tests/format/checkpoint.h"

namespace tensord::test {

std::string fixture(const std::string& name);

MemoryCheckpoint open_fixture(const std::string& name);

/// Reads `bytes` as if they were the file `name` among the fixtures.
MemoryCheckpoint open_bytes(std::string_view bytes, const std::string& name = "file");

/// Its little-endian bytes.
template <typename Number>
std::string bytes_of(Number number) {
  return {reinterpret_cast<const char*>(&number), sizeof(number)};
}

std::string repeat(std::string_view text, std::size_t count);

/// `text` with the first `from` replaced, which must be there.
std::string replaced(std::string text, std::string_view from, std::string_view to);

/// A zip archive of one member.
std::string zip_of(const std::string& name, std::string_view content, bool deflate);

/// A .npy file.
std::string npy_of(std::string_view header, std::string_view data = {});

}  // namespace tensord::test
