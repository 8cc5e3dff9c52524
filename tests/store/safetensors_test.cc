#include "tests/format/checkpoint.h"
#include "tests/support/expect.h"
#include "tests/support/sample.h"

namespace tensord::test {
namespace {

MemoryCheckpoint read(std::string_view bytes) { return {"model", bytes, nullptr}; }

MemoryCheckpoint read(std::string_view header, std::string_view data) {
  return read(safetensors_bytes(header, data));
}

std::string one(const std::string& dtype, const std::string& shape, const std::string& offsets,
                const std::string& name = "w") {
  return '"' + name + R"(":{"dtype":")" + dtype + R"(","shape":)" + shape + R"(,"data_offsets":)" +
         offsets + "}";
}

}  // namespace

TEST_CASE("safetensors headers may be odd, as the library allows") {
  CHECK(read("{}", "").index().size() == 0);
  CHECK(read(R"(  {"__metadata__":null}  )", "").index().size() == 0);
  CHECK(read(R"({"w":{"note":[{}],"data_offsets":[0,2],"shape":[],"dtype":"I16"}})", "ab")
            .get({"w"}) == "ab");
  CHECK(read("{" + one("F4", "[2,3]", "[0,3]") + "}", "abc").get({"w"}) == "abc");
  CHECK(read("{" + one("F6_E2M3", "[4]", "[0,3]") + "}", "abc").get({"w"}) == "abc");

  const auto twice =
      read("{" + one("F32", "[9]", "[1,2]") + "," + one("U8", "[2]", "[0,2]") + "}", "ab");
  CHECK(twice.index().size() == 1);
  CHECK(twice.get({"w"}) == "ab");
  const auto unknown =
      read("{" + one("F3", "[8]", "[0,3]") + "," + one("U8", "[]", "[3,4]", "v") + "}", "abcd");
  CHECK(unknown.get({"v"}) == "d");
  CHECK_FAILS(unknown.get({"w"}), unsupported, "unknown dtype \"F3\"");
}

TEST_CASE("a safetensors file is validated whole, at open") {
  const auto refused = [](const std::string& fields, std::string_view data, const char* words) {
    CHECK_FAILS(read("{" + fields + "}", data), bad_checkpoint, words);
  };
  refused(one("F32", "[2]", "[0,8]"), "abcd", "Is the download incomplete?");
  refused(one("F32", "[2]", "[0,4]"), "abcd", "takes 8 bytes");
  refused(one("U8", "[2]", "[0,2]"), "abcd", "2 bytes follow");
  refused(one("U8", "[2]", "[2,4]"), "abcd", "gap");
  refused(one("U8", "[3]", "[0,3]") + "," + one("U8", "[2]", "[2,4]", "v"), "abcd", "overlaps");
  refused(one("U8", "[4294967296,4294967296]", "[0,0]"), "", "too large");
  refused(one("U8", "[-1]", "[0,0]"), "", "malformed");
  refused(one("U8", "[1.5]", "[0,0]"), "", "malformed");
  refused(one("U8", "[0]", "[4,0]"), "abcd", "ascending");
  refused(one("F4", "[3]", "[0,1]"), "a", "not whole blocks");
  refused(R"("w":{"dtype":"U8"})", "", "needs a dtype, a shape");
  refused(R"("__metadata__":{"a":1})", "", "malformed");
  CHECK_FAILS(read(std::string("{}\0", 3), ""), bad_checkpoint, "\\x00\", where only spaces");
  CHECK_FAILS(read(safetensors_bytes("{" + std::string(100, ' ') + "}").substr(0, 50)),
              bad_checkpoint, "incomplete");
  CHECK_FAILS(read(std::string("\0\0\0\x40\0\0\0\0{}", 10)), limit, "100,000,000");
}

TEST_CASE("what a failed download leaves is called by its name") {
  CHECK_FAILS(read(""), bad_checkpoint, "is empty");
  CHECK_FAILS(read("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"),
              bad_checkpoint, "LFS pointer");
  CHECK_FAILS(read("\n<!DOCTYPE html>\n<title>Sign in</title>"), bad_checkpoint, "HTML page");
  CHECK_FAILS(read(std::string(4096, '\0')), bad_checkpoint, "starts with zeros");
  CHECK_FAILS(read(R"({"error": "Entry not found"})"), bad_checkpoint, "JSON");
}

}  // namespace tensord::test
