// Files that are not served, folders, and JSON that is too much.
#include "store/format/folder.h"
#include "tests/format/fixtures.h"
#include "tests/support/expect.h"

namespace tensord::test {
namespace {

std::string choose(const std::vector<std::string>& names) {
  return choose_main_file(names, has_checkpoint_extension);
}

TEST_CASE("a model in another format is named, with the way to safetensors") {
  const std::string rest(64, 'x');
  for (const auto& model : std::vector<std::pair<std::string, std::string>>{
           {"RTEN" + rest, ".rten"},
           {"\x1c\x01\x01\x01RTEN" + rest, ".rten"},
           {"\x08\x09\x12\x07pytorch" + rest, "ONNX"},
           {"\x08\x01\x12" + rest, "TensorFlow"},
           {rest + "\x57\xfb\x80\x8b\x24\x75\x47\xdb", "TensorFlow"}}) {
    CHECK_FAILS(open_bytes(model.first), bad_checkpoint, model.second);
    CHECK_FAILS(open_bytes(model.first), bad_checkpoint, "safetensors");
  }
  CHECK_FAILS(open_bytes(rest, "variables.data-00000-of-00001"), bad_checkpoint, "TensorFlow");
  CHECK_FAILS(open_bytes("\x80\x04" + rest), bad_checkpoint, "pickle");
}

TEST_CASE("a folder resolves as transformers does") {
  CHECK(choose({"pytorch_model.bin", "tf_model.h5", "model.safetensors"}) == "model.safetensors");
  CHECK(choose({"tf_model.h5", "pytorch_model.bin.index.json"}) == "pytorch_model.bin.index.json");
  CHECK(choose({"config.json", "metadata.json", "model.weights.h5"}) == "model.weights.h5");
  CHECK(choose({"m.weights.json", "m_00000.weights.h5", "m_00001.weights.h5"}) == "m.weights.json");
  CHECK(choose({"m-00002-of-00002.gguf", "m-00001-of-00002.gguf"}) == "m-00001-of-00002.gguf");
  CHECK(choose({"a.pt", "b.safetensors", "model.onnx"}) == "b.safetensors");
  CHECK_FAILS(choose({"q4.gguf", "q8.gguf"}), invalid_argument, "\"q4.gguf\", \"q8.gguf\"");
}

TEST_CASE("a folder of another format leads to the file that explains it") {
  CHECK(choose({"config.json", "model.onnx"}) == "model.onnx");
  CHECK(choose({"fingerprint.pb", "saved_model.pb"}) == "saved_model.pb");
  CHECK(choose({"checkpoint", "m.ckpt.data-00000-of-00001", "m.ckpt.index"}) == "m.ckpt.index");
  CHECK_FAILS(choose({"README.md"}), checkpoint_not_found, "no checkpoint");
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
