// Files that are not served, or not whole, and JSON that is too much.
#include "tests/format/fixtures.h"
#include "tests/support/expect.h"

namespace tensord::test {
namespace {

TEST_CASE("a model in another format is named, with the way to safetensors") {
  const std::string rest(64, 'x');
  for (const auto& model : std::vector<std::pair<std::string, std::string>>{
           {"RTEN" + rest, ".rten"},
           {"\x1c\x01\x01\x01RTEN" + rest, ".rten"},
           {"\x08\x01\x12" + rest, "TensorFlow"},
           {rest + "\x57\xfb\x80\x8b\x24\x75\x47\xdb", "TensorFlow"}}) {
    CHECK_FAILS(open_bytes(model.first), bad_checkpoint, model.second);
    CHECK_FAILS(open_bytes(model.first), bad_checkpoint, "safetensors");
  }
  CHECK_FAILS(open_bytes(rest, "variables.data-00000-of-00001"), bad_checkpoint, "TensorFlow");
  CHECK_FAILS(open_bytes("\x80\x04" + rest), bad_checkpoint, "pickle");
}

TEST_CASE("ONNX takes external data only from its own folder") {
  const std::string model = fixture("external.onnx");
  CHECK_FAILS(open_bytes(replaced(model, "external.data", "../ernal.data")), bad_checkpoint,
              "outside");
  CHECK_FAILS(open_bytes(replaced(model, "external.data", "/xternal.data")), bad_checkpoint,
              "outside");
  CHECK_FAILS(open_bytes("\x08\x09\x12\x07pytorch"), bad_checkpoint, "no ONNX graph");
}

TEST_CASE("a second object in a file is refused or listed") {
  const std::string small = zip_of("w.npy", fixture("version1.npy"), false);
  for (const std::string& first : {fixture("bare.pt"), fixture("views.pt"), small}) {
    for (const std::string& second : {fixture("bare.pt"), small}) {
      CHECK_FAILS(open_bytes(first + second), bad_checkpoint, "several zip archives");
    }
  }
  for (const char* name : {"version1.npy", "views-legacy.pt", "bare.pt", "blocks.gguf"}) {
    INFO(std::string(name));
    const std::size_t skipped = open_fixture(name).index().contents().skipped.size();
    CHECK(open_bytes(fixture(name) + std::string(9, '\0')).index().contents().skipped.size() ==
          skipped);
    CHECK_FAILS(open_bytes(fixture(name) + fixture("version2.npy")).get({"<trailing data>"}),
                unsupported, "bytes follow");
  }
}

TEST_CASE("only a short file is said to be an incomplete download") {
  const auto suggests_download = [](const std::string& file) {
    try {
      open_bytes(file).get({"float32"});
    } catch (const Error& error) {
      return std::string_view(error.what()).find("incomplete") != std::string_view::npos;
    }
    FAIL("it was served");
    return true;
  };
  const std::string torch = fixture("dtypes.pt");
  CHECK(suggests_download(torch.substr(0, torch.size() - 1)));
  CHECK_FALSE(suggests_download(replaced(torch, "PK\1\2", "XX\1\2")));
  CHECK_FALSE(suggests_download(replaced(torch, "K\2K\3\x86", "K\3K\3\x86")));
  CHECK_FALSE(suggests_download(zip_of("m/data.pkl", "\x80\2N", false)));
  CHECK_FALSE(suggests_download(replaced(fixture("earliest.h5"), {"\x1a\n\0", 3}, "\x1a\n\x77")));
  CHECK_FALSE(suggests_download(R"({"weight_map": {"w" "file"}})"));
  CHECK_FALSE(suggests_download(std::string(4096, '\0')));
}

TEST_CASE("of a key that an index repeats, the last value counts") {
  const auto index = open_bytes(R"({"weight_map": {"tensor": "absent", "tensor": "bare.pt"}})");
  CHECK(index.get({"tensor"}) == open_fixture("bare.pt").get({"tensor"}));
}

TEST_CASE("crowded JSON is refused before it is parsed") {
  const auto safetensors = [](const std::string& header) {
    return open_bytes(bytes_of<std::uint64_t>(header.size()) + header);
  };
  constexpr std::size_t kMany = 9'000'000;
  CHECK_FAILS(safetensors("{" + repeat("\"\":{},", kMany / 3)), limit, "tensors");
  CHECK_FAILS(safetensors("{\"w\":{\"shape\":[" + repeat("1,", kMany)), limit, "dimensions");
  CHECK_FAILS(safetensors("{\"w\":" + repeat("[[", kMany)), limit, "nested");
  CHECK_FAILS(open_bytes("{\"weight_map\":{" + repeat("\"\":\"\",", 1'000'001) + "\"\":\"\"}}"),
              limit, "tensors");
}

}  // namespace
}  // namespace tensord::test
