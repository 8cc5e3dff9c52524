// What every format must do, on files that its own library wrote.
#include <hwy/targets.h>
#include <zlib.h>

#include <cmath>
#include <cstring>
#include <map>
#include <random>
#include <sstream>

#include "store/base/text.h"
#include "store/format/tar.h"
#include "tests/format/fixtures.h"
#include "tests/support/expect.h"

namespace tensord::test {
namespace {

/// A line of expected.tsv. For a skipped entry, `shape` is a word of the reason.
struct Expected {
  std::string name, dtype, shape, stored, wide;
};

std::map<std::string, std::vector<Expected>> expectations() {
  std::map<std::string, std::vector<Expected>> files;
  std::istringstream lines(fixture("expected.tsv"));
  for (std::string line, file; std::getline(lines, line);) {
    std::istringstream fields(line);
    Expected row;
    for (std::string* field : {&file, &row.name, &row.dtype, &row.shape, &row.stored, &row.wide}) {
      std::getline(fields, *field, '\t');
    }
    files[file].push_back(row);
  }
  REQUIRE(files.size() > 20);
  return files;
}

std::string crc(std::string_view data) {
  return std::to_string(crc32(0, reinterpret_cast<const Bytef*>(data.data()), data.size()));
}

/// The tensor as f32, with every NaN made the same one.
std::string widened(const MemoryCheckpoint& checkpoint, const std::string& name,
                    const Slice& slice = {}) {
  std::string data = checkpoint.get({name, DType::f32, slice}, 256);
  for (std::size_t at = 0; at < data.size(); at += sizeof(float)) {
    float value = 0;
    std::memcpy(&value, &data[at], sizeof(value));
    if (std::isnan(value)) data.replace(at, sizeof(float), bytes_of(NAN));
  }
  return data;
}

void check_entry(const MemoryCheckpoint& checkpoint, const Expected& want) {
  INFO(want.name);
  if (want.dtype == "shadowed") return;  // It is listed as skipped, under a name that is served.
  if (want.dtype == "skipped") {
    CHECK_FAILS(checkpoint.get({want.name}), unsupported, want.shape);
    return;
  }
  const Entry& entry = checkpoint.index()[checkpoint.index().number_of(want.name)];
  CHECK(std::string(to_string(entry.dtype)) == want.dtype);
  CHECK(shape_text(entry.shape) == want.shape);
  CHECK(crc(checkpoint.get({want.name})) == want.stored);
  if (want.wide == "-") {
    CHECK_FAILS(widened(checkpoint, want.name), unsupported, want.dtype);
  } else {
    CHECK(crc(widened(checkpoint, want.name)) == want.wide);
  }
}

/// The floats of `whole` that `ranges` take, one at a time.
std::string cut(std::string_view whole, std::span<const std::int64_t> shape,
                std::span<const Range> ranges) {
  if (shape.empty()) return std::string(whole);
  const std::size_t row = whole.size() / shape[0];
  std::string out;
  for (std::int64_t i = *ranges[0].start; i < *ranges[0].stop; i += ranges[0].step) {
    out += cut(whole.substr(i * row, row), shape.subspan(1), ranges.subspan(1));
  }
  return out;
}

TEST_CASE("every fixture gives what its own library reads, and nothing else") {
  for (const auto& file : expectations()) {
    INFO(file.first);
    const MemoryCheckpoint checkpoint = open_fixture(file.first);
    for (const Expected& want : file.second) check_entry(checkpoint, want);
    const Contents& contents = checkpoint.index().contents();
    CHECK(contents.entries.size() + contents.skipped.size() == file.second.size());
    CHECK_NOTHROW(checkpoint.verify());
  }
}

TEST_CASE("the dequantisers equal gguf.dequantize on every target") {
  for (const auto target : hwy::SupportedAndGeneratedTargets()) {
    INFO(std::string(hwy::TargetName(target)));
    hwy::SetSupportedTargetsForTest(target);
    for (const char* file : {"blocks.gguf", "small-blocks.gguf"}) {
      const std::vector<Expected> rows = expectations().at(file);
      for (const Expected& want : rows) check_entry(open_fixture(file), want);
    }
  }
  hwy::SetSupportedTargetsForTest(0);
}

TEST_CASE("any slice is that part of the whole") {
  std::mt19937 random(1);
  const auto below = [&](std::int64_t end) { return static_cast<std::int64_t>(random() % end); };
  for (const auto& file : expectations()) {
    const MemoryCheckpoint checkpoint = open_fixture(file.first);
    for (const Expected& want : file.second) {
      if (want.wide.empty() || want.wide == "-") continue;
      const Shape& shape = checkpoint.index()[checkpoint.index().number_of(want.name)].shape;
      const std::string whole = widened(checkpoint, want.name);
      for (int round = 0; round < 10 && !whole.empty(); ++round) {
        std::vector<Range> ranges;
        for (const std::int64_t size : shape) {
          const std::int64_t start = below(size);
          ranges.push_back({start, size - below(size - start), 1 + below(3)});
        }
        const Slice slice(ranges.begin(), ranges.end());
        INFO(file.first, " ", want.name, " ", to_string(slice));
        CHECK(crc(widened(checkpoint, want.name, slice)) == crc(cut(whole, shape, ranges)));
      }
    }
  }
}

TEST_CASE("a file that is cut short says so") {
  for (const auto& file : expectations()) {
    if (is_tar(std::as_bytes(std::span<const char>(fixture(file.first)))))
      continue;  // Mostly padding.
    const std::string whole = fixture(file.first);
    // GGUF pads its end.
    for (const std::size_t size : {whole.size() / 40 + 1, whole.size() / 3, whole.size() * 2 / 3}) {
      INFO(file.first, " at ", size);
      if (whole.find_first_not_of('\0') >= size) continue;  // Within a user block.
      CHECK_FAILS(open_bytes(whole.substr(0, size), file.first), bad_checkpoint, "incomplete");
    }
  }
}

TEST_CASE("the format is told by content") {
  for (const auto& [file, format] :
       std::map<std::string, std::string>{{"views.pt", "pytorch"},
                                          {"views-legacy.pt", "pytorch"},
                                          {"pytorch_model.bin.index.json", "pytorch"},
                                          {"script.pt", "torchscript"},
                                          {"version1.npy", "npy"},
                                          {"stored.npz", "npz"},
                                          {"big.gguf", "gguf"},
                                          {"userblock.h5", "hdf5"},
                                          {"sharded.weights.json", "hdf5"},
                                          {"deflated.keras", "keras"}}) {
    CHECK(open_bytes(fixture(file), "model.safetensors").index().format() == format);
  }
}

}  // namespace
}  // namespace tensord::test
