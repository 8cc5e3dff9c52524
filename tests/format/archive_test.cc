// Zip and tar archives, deflate, and the NumPy files in them.
#include <algorithm>
#include <numeric>
#include <thread>

#include "tests/format/fixtures.h"
#include "tests/support/expect.h"

namespace tensord::test {
namespace {

/// How many bytes this process has read through descriptors.
std::uint64_t bytes_read() {
  return std::stoull(read_file("/proc/self/io").substr(std::string_view("rchar:").size()));
}

/// A 2048 x 1024 matrix of distinct integers.
std::string matrix(const std::string& fortran_order) {
  std::vector<std::uint32_t> values(2048 * 1024);
  std::iota(values.begin(), values.end(), 0);
  return npy_of("{'descr': '<u4', 'shape': (2048, 1024), 'fortran_order': " + fortran_order + "}",
                as_text(std::as_bytes(std::span(values))));
}

TEST_CASE("a deflated member is inflated about once, however many parts it is read in") {
  for (const char* order : {"False", "True"}) {
    const std::string array = matrix(order);
    const std::string archive = zip_of("w.npy", array, true);
    for (const char* slice : {"", ":, 100:900", "5::3, ::7"}) {
      INFO(std::string(order), " ", std::string(slice));
      const MemoryCheckpoint checkpoint = open_bytes(archive);
      const std::string wanted = open_bytes(array).get({"tensor", {}, parse_slice(slice)});
      const std::uint64_t before = bytes_read();
      CHECK((checkpoint.get({"w", {}, parse_slice(slice)}, 30'000) == wanted));
      CHECK(bytes_read() - before < 3 * archive.size());
    }
  }
}

TEST_CASE("threads read one deflated member at once") {
  const std::string array = matrix("False");
  const MemoryCheckpoint checkpoint = open_bytes(zip_of("w.npy", array, true));
  std::vector<std::string> quarters(4);
  {
    std::vector<std::jthread> threads;
    for (std::int64_t rank = 3; rank >= 0; --rank) {
      threads.emplace_back([&, rank] {
        quarters[rank] = checkpoint.get({.name = "w", .shard = Shard{0, rank, 4}}, 50'000);
      });
    }
  }
  CHECK(
      (quarters[0] + quarters[1] + quarters[2] + quarters[3] == open_bytes(array).get({"tensor"})));
}

TEST_CASE("a tar archive that is cut short or damaged says so") {
  const std::string archive = fixture("gguf.tar");
  for (std::size_t size = 512; size <= archive.rfind("GGUF"); size += 256) {
    CHECK_FAILS(open_bytes(archive.substr(0, size)), bad_checkpoint, "incomplete");
  }
  CHECK_FAILS(open_bytes(replaced(archive, "PaxHeader", "PaxHeadex")), bad_checkpoint, "damaged");
  CHECK_FAILS(open_bytes(replaced(archive, " path=", "9path=")), bad_checkpoint,
              "damaged at byte 0");
}

TEST_CASE("verify finds a changed byte") {
  const std::string array = npy_of("{'descr':'|u1','fortran_order':False,'shape':(4,)}", "data");
  const MemoryCheckpoint checkpoint =
      open_bytes(replaced(zip_of("w.npy", array, false), "data", "date"));
  CHECK(checkpoint.get({"w"}) == "date");
  CHECK_FAILS(checkpoint.verify(), bad_checkpoint, "\"w.npy\" fails its CRC");
}

TEST_CASE("a member cannot claim more than it holds") {
  const std::string array = npy_of("{'descr':'|u1','fortran_order':False,'shape':(99,)}", "data");
  const auto claiming = [&](std::uint32_t size) {
    std::string archive = zip_of("w.npy", array, true);
    return archive.replace(archive.rfind("w.npy") - 22, sizeof(size), bytes_of(size));
  };
  CHECK_FAILS(open_bytes(claiming(1 << 30)).get({"w"}), unsupported, "deflate cannot");
  CHECK_FAILS(open_bytes(claiming(1000)).get({"w"}), bad_checkpoint, "ends early");
}

TEST_CASE("an archive that claims too many members is refused on its word") {
  std::string archive = fixture("bare.pt");
  archive.replace(archive.rfind("PK\6\6") + 32, 8, bytes_of<std::uint64_t>(1 << 30));
  CHECK_FAILS(open_bytes(archive), limit, "zip members");
}

TEST_CASE("a directory is counted, in case its 16-bit count has overflowed") {
  const auto archive_of = [](std::size_t members) {
    const std::string directory = repeat("PK\1\2" + std::string(42, '\0'), members);
    return "PK\3\4" + directory + "PK\5\6" + std::string(8, '\0') +
           bytes_of<std::uint32_t>(directory.size()) + bytes_of<std::uint32_t>(4) +
           std::string(2, 0);
  };
  CHECK_FAILS(open_bytes(archive_of(250'001)), limit, "zip members");
  CHECK_FAILS(open_bytes(archive_of(600'000)), limit, "bytes of zip directory");
}

TEST_CASE("Keras's NumPy weights are an archive within the archive") {
  const std::string layers = zip_of("layers/dense.npy", fixture("version1.npy"), true);
  CHECK(open_bytes(zip_of("model.weights.npz", layers, true)).get({"layers.dense"}) ==
        open_fixture("version1.npy").get({"tensor"}));
}

TEST_CASE("an archive of something else says what it holds") {
  CHECK_FAILS(open_bytes(zip_of("notes.txt", "text", false)), bad_checkpoint, "notes.txt");
}

TEST_CASE("a member's name need not be the UTF-8 that it is marked as") {
  std::string archive = zip_of("caf\xe9.npy", fixture("version1.npy"), false);
  archive[archive.rfind("PK\1\2") + 9] = 0x08;
  CHECK(open_bytes(archive).get({"caf\\xe9"}) == open_fixture("version1.npy").get({"tensor"}));
}

TEST_CASE("NumPy headers are Python literals") {
  const std::string python2 = "{\"shape\": (2L, 1L), 'fortran_order': False, 'descr': '|u1', }  \n";
  CHECK(open_bytes(npy_of(python2, "ab")).index()[0].shape == Shape{2, 1});
  CHECK_FAILS(open_bytes(npy_of("{'shape': (-1,)}")), bad_checkpoint, "malformed");
  CHECK_FAILS(open_bytes(npy_of("{'descr': [[[")), bad_checkpoint, "malformed");
  CHECK_FAILS(open_bytes(npy_of("{'shape': ()}")), bad_checkpoint, "lacks");
  CHECK_FAILS(open_bytes(npy_of("{'shape': (" + repeat("1,", 65) + ")}")), limit, "dimensions");
  CHECK_FAILS(open_bytes(npy_of(repeat(" ", 2 << 20))), limit, "NumPy header");
}

}  // namespace
}  // namespace tensord::test
