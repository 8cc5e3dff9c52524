#include "tests/format/fixtures.h"

#include <zlib.h>

#include <cstdint>

namespace tensord::test {

std::string fixture(const std::string& name) { return read_file(TENSORD_FIXTURES "/" + name); }

MemoryCheckpoint open_fixture(const std::string& name) { return open_bytes(fixture(name), name); }

MemoryCheckpoint open_bytes(std::string_view bytes, const std::string& name) {
  return {name, bytes, fixture};
}

std::string repeat(std::string_view text, std::size_t count) {
  std::string out(text);
  while (out.size() < text.size() * count) out += out;
  out.resize(text.size() * count);
  return out;
}

std::string replaced(std::string text, std::string_view from, std::string_view to) {
  return text.replace(text.find(from), from.size(), to);
}

std::string zip_of(const std::string& name, std::string_view content, bool deflate) {
  const auto* data = reinterpret_cast<const Bytef*>(content.data());
  std::string packed(content);
  if (deflate) {
    uLongf size = compressBound(content.size());
    packed.resize(size);
    compress2(reinterpret_cast<Bytef*>(packed.data()), &size, data, content.size(), Z_BEST_SPEED);
    packed = packed.substr(2, size - 6);  // Without zlib's header and checksum.
  }
  const auto u16 = bytes_of<std::uint16_t>;
  const auto u32 = bytes_of<std::uint32_t>;
  const std::string common = u16(20) + u16(0) + u16(deflate ? 8 : 0) + u32(0) +
                             u32(crc32(0, data, content.size())) + u32(packed.size()) +
                             u32(content.size()) + u16(name.size()) + u16(0);
  const std::string member = "PK\3\4" + common + name + packed;
  const std::string directory = "PK\1\2" + u16(20) + common + std::string(14, '\0') + name;
  return member + directory + "PK\5\6" + u32(0) + u16(1) + u16(1) + u32(directory.size()) +
         u32(member.size()) + u16(0);
}

std::string npy_of(std::string_view header, std::string_view data) {
  return ("\x93NUMPY" + bytes_of<std::uint16_t>(2) + bytes_of<std::uint32_t>(header.size()))
      .append(header)
      .append(data);
}

}  // namespace tensord::test
