#include "tests/format/fixtures.h"
#include "tests/support/expect.h"

namespace tensord::test {
namespace {

constexpr auto u32 = bytes_of<std::uint32_t>;
constexpr auto u64 = bytes_of<std::uint64_t>;

std::string header(std::uint64_t tensors, std::uint64_t keys) {
  return "GGUF" + u32(3) + u64(tensors) + u64(keys);
}

std::string text(const std::string& characters) { return u64(characters.size()) + characters; }

/// The start of a file whose one key, "k", is an array.
std::string array_of(std::uint32_t type, std::uint64_t count) {
  return header(0, 1) + text("k") + u32(9) + u32(type) + u64(count);
}

std::string tensor_of(std::uint32_t type, std::uint64_t length, std::uint64_t offset = 0) {
  return header(1, 0) + text("w") + u32(1) + u64(length) + u32(type) + u64(offset) +
         std::string(100, '\0');
}

TEST_CASE("GGUF metadata is text, or JSON") {
  for (const char* file : {"little.gguf", "big.gguf", "split-00001-of-00003.gguf"}) {
    const auto metadata = open_fixture(file).index().contents().metadata;
    CHECK(metadata.at("general.architecture") == "test");
    CHECK(metadata.at("count") == "-7");
    CHECK(metadata.at("rate") == "0.1");
    CHECK(metadata.at("flag") == "true");
    CHECK(metadata.at("tokens") == R"(["a\"\u000a","é"])");
    CHECK(metadata.at("nested") == "[[1,2],[3]]");
  }
}

TEST_CASE("a huge array is counted, not written out") {
  const MemoryCheckpoint checkpoint = open_bytes(array_of(0, 9'000'000) + repeat("x", 9'000'000));
  CHECK(checkpoint.index().contents().metadata.at("k") == "<9000000 items>");
}

TEST_CASE("any part of a split file opens the whole, by name") {
  const std::string second = fixture("split-00002-of-00003.gguf");
  CHECK(open_bytes(second, "split-00002-of-00003.gguf").index().size() == 3);
  CHECK_FAILS(open_bytes(second, "renamed.gguf"), bad_checkpoint, "-00002-of-00003.gguf");
  CHECK_FAILS(MemoryCheckpoint("split-00002-of-00003.gguf", second,
                               [&](auto&) { return std::string(second); }),
              bad_checkpoint, "not part 1 of 3");
}

TEST_CASE("a GGUF tensor that cannot be served is skipped") {
  CHECK_FAILS(open_bytes(tensor_of(4, 32)).get({"w"}), unsupported, "type 4");
  CHECK_FAILS(open_bytes(tensor_of(2, 31)).get({"w"}), unsupported, "whole blocks of q4_0");
}

TEST_CASE("a GGUF file that is wrong, or past a limit, is refused") {
  CHECK_FAILS(open_bytes("GGUF" + u32(1) + u64(0) + u64(0)), unsupported, "version 1");
  CHECK_FAILS(open_bytes(tensor_of(0, 1, -8)), bad_checkpoint, "offset");
  CHECK_FAILS(open_bytes(tensor_of(0, 1ULL << 62)), bad_checkpoint, "too large");
  CHECK_FAILS(open_bytes(header(0, 1) + text("general.alignment") + u32(4) + u32(0)),
              bad_checkpoint, "alignment");
  CHECK_FAILS(open_bytes(header(1ULL << 40, 0)), limit, "tensors");
  CHECK_FAILS(open_bytes(header(0, 1ULL << 40)), limit, "metadata keys");
  CHECK_FAILS(open_bytes(header(0, 1) + u64(-1)), limit, "GGUF header");
  CHECK_FAILS(open_bytes(array_of(8, 1ULL << 61)), limit, "GGUF header");
  CHECK_FAILS(open_bytes(array_of(9, 1) + repeat(u32(9) + u64(1), 20)), limit, "nested");
}

}  // namespace
}  // namespace tensord::test
