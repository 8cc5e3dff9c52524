#include <filesystem>

#include "tests/format/fixtures.h"
#include "tests/support/expect.h"

namespace tensord::test {
namespace {

using namespace std::string_literals;

MemoryCheckpoint open_pickle(const std::string& opcodes, bool deflate = false) {
  return open_bytes(zip_of("archive/data.pkl", "\x80\x02" + opcodes + ".", deflate));
}

/// The opcodes for a NumPy array of two bytes, as Python 2 wrote them.
const std::string kArray =
    "cnumpy.core.multiarray\n_reconstruct\n)R(K\1K\2\x85"
    "cnumpy\ndtype\nU\2u1\x85R(K\3U\1|tb\x89U\2\7\x09tb";

bool are_aliases(const Index& index, const std::string& a, const std::string& b) {
  return index.original(index.number_of(a)) == index.original(index.number_of(b));
}

TEST_CASE("tied tensors are aliases, and other views are not") {
  for (const char* file : {"views.pt", "views-legacy.pt", "views-deflated.pt"}) {
    const MemoryCheckpoint checkpoint = open_fixture(file);
    CHECK(are_aliases(checkpoint.index(), "base", "tied"));
    CHECK_FALSE(are_aliases(checkpoint.index(), "base", "permuted"));
  }
  CHECK(are_aliases(open_fixture("module.pt").index(), "0.weight", "2.weight"));
}

TEST_CASE("a pickled command does not run") {
  REQUIRE(fixture("protocol2.pt").find("touch unpickled") != std::string::npos);
  open_fixture("protocol2.pt");
  CHECK_FALSE(std::filesystem::exists("unpickled"));
}

TEST_CASE("a file with no tensors opens, and says so") {
  CHECK_FAILS(open_fixture("nothing.pt").get({"epoch"}), tensor_not_found, "it has none");
}

TEST_CASE("the byteorder record is obeyed") {
  const std::string file = fixture("dtypes.pt");
  // The member's size, in the directory, is 22 bytes before its name.
  std::string big = replaced(file, "little", "big   ");
  big[big.rfind("dtypes/byteorder") - 22] = 3;
  std::string swapped = open_bytes(big).get({"int16"});
  for (std::size_t i = 0; i < swapped.size(); i += 2) std::swap(swapped[i], swapped[i + 1]);
  CHECK(swapped == open_bytes(file).get({"int16"}));
}

TEST_CASE("Python 2's forms are read") {
  const MemoryCheckpoint ordered =
      open_pickle("ccollections\nOrderedDict\n]](U\1w" + kArray + "ea\x85R");
  CHECK(ordered.get({"w"}) == "\7\x09");
  const MemoryCheckpoint instance = open_pickle("(i__main__\nOld\n}U\1w" + kArray + "sb");
  CHECK(instance.get({"w"}) == "\7\x09");
}

TEST_CASE("one tensor that is wrong leaves the others") {
  std::string file = fixture("dtypes.pt");
  file.replace(file.rfind("dtypes/data/0"), 13, "dtypes/data/x");
  const MemoryCheckpoint checkpoint = open_bytes(file);
  CHECK_FAILS(checkpoint.get({"float32"}), unsupported, "lacks its storage");
  CHECK(checkpoint.get({"float64"}).size() == 48);

  const MemoryCheckpoint wide =
      open_bytes(replaced(fixture("dtypes.pt"), "K\2K\3\x86", "K\3K\3\x86"));
  CHECK_FAILS(wide.get({"float32"}), unsupported, "the data ends at 24");
}

TEST_CASE("what may hold a tensor is served or listed") {
  const std::string blob = "C\x10" + std::string(16, '\1');
  CHECK_FAILS(open_pickle("cm\nPacked\n" + blob + "\x85R").get({"0"}), unsupported, "binary data");
  CHECK(open_pickle(blob).index().contents().skipped.empty());
  CHECK_FAILS(open_pickle("\x97").get({"tensor"}), unsupported, "outside the pickle");
  CHECK_FAILS(open_pickle("K\1Q").get({"tensor"}), unsupported, "outside the pickle");
  // As a key, as a keyword argument, and dropped from the stack.
  for (const std::string& opcodes :
       {"}" + kArray + "Ns", "cm\nC\n)}U\1w" + kArray + "s\x92", kArray + "0N"}) {
    const MemoryCheckpoint checkpoint = open_pickle(opcodes);
    REQUIRE(checkpoint.index().size() == 1);
    CHECK(checkpoint.index()[0].name.starts_with("<detached>.0"));
    CHECK(checkpoint.get({checkpoint.index()[0].name}) == "\7\x09");
  }
  std::string file = fixture("bare.pt");
  file.replace(file.rfind("/data/0"), 7, "/data/x");
  CHECK_FAILS(open_bytes(file).get({"<detached>.0"}), unsupported, "no tensor uses");
}

TEST_CASE("a damaged pickle is refused") {
  CHECK_FAILS(open_pickle("R"), bad_checkpoint, "lacks its operands");
  CHECK_FAILS(open_pickle("Nt"), bad_checkpoint, "mark is missing");
  CHECK_FAILS(open_pickle("h\5"), bad_checkpoint, "has not made");
  CHECK_FAILS(open_pickle("NNa"), bad_checkpoint, "no container");
  CHECK_FAILS(open_pickle("}(Nu"), bad_checkpoint, "key has no value");
  CHECK_FAILS(open_pickle("\xff"), bad_checkpoint, "no opcode");
  CHECK_FAILS(open_pickle("X\xff\xff\xff\x7f"), bad_checkpoint, "cut short");
  CHECK_FAILS(open_pickle("\x80\6N"), unsupported, "protocol 6");
}

TEST_CASE("a pickle past a limit is refused") {
  CHECK_FAILS(open_pickle("Nr\xff\xff\xff\xff"), limit, "bytes of pickled objects");
  CHECK_FAILS(open_pickle(repeat("]", 2'000'000)), limit, "bytes of pickled objects");
  CHECK_FAILS(open_pickle(repeat("N0", 10'000'001)), limit, "opcodes");
  CHECK_FAILS(open_pickle("N" + repeat("\x85", 300)), limit, "levels");
  CHECK_FAILS(open_pickle(repeat("N", 65 << 20), true), limit, "compressed pickle");
  // Each "2\x86" doubles the number of paths.
  CHECK_FAILS(open_pickle("N" + repeat("2\x86", 60)), limit, "paths");
  CHECK_FAILS(open_pickle(kArray + repeat("2\x86", 60)), limit, "names and shapes");
}

TEST_CASE("objects that all refer to each other are each entered once") {
  constexpr char kLists = 40;
  std::string opcodes;
  for (char i = 0; i < kLists; ++i) opcodes += "]q"s + i + kArray + "a";
  for (char i = 0; i < kLists; ++i) {
    for (char j = 0; j < kLists; ++j) opcodes += "h"s + i + "h" + j + "a0";
  }
  CHECK(open_pickle(opcodes).index().size() == kLists);
}

TEST_CASE("bytes that protocol 2 wrote as text can be read from anywhere") {
  constexpr std::uint32_t kSize = 200'000;
  std::string data;
  std::string text;
  for (std::uint32_t i = 0; i < kSize; ++i) {
    const unsigned char byte = i * i / 7;
    data += static_cast<char>(byte);
    if (byte >= 0x80) text += static_cast<char>(0xc0 | byte >> 6);
    text += static_cast<char>(byte >= 0x80 ? byte & 0xbf : byte);
  }
  const auto array_of = [&](std::uint32_t size) {
    return replaced(replaced(kArray, "K\2\x85", "J" + bytes_of(size) + "\x85"), "U\2\7\x09",
                    "c_codecs\nencode\nX" + bytes_of<std::uint32_t>(text.size()) + text + "\x85R");
  };
  const MemoryCheckpoint checkpoint = open_pickle(array_of(kSize));
  CHECK((checkpoint.get({.name = "tensor", .slice = {Range{150'000}}}) == data.substr(150'000)));
  CHECK((checkpoint.get({"tensor"}, 50'000) == data));
  CHECK_FAILS(open_pickle(array_of(kSize + 1)).get({"tensor"}), bad_checkpoint, "less data");
}

}  // namespace
}  // namespace tensord::test
