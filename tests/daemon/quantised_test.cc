// Weights that are stored as codes and scales, against what tests/format/make_quantised.py wrote.
#include <algorithm>
#include <nlohmann/json.hpp>
#include <random>

#include "store/base/text.h"
#include "store/tensor/convert.h"
#include "tensord/var_builder.h"
#include "tests/daemon/served.h"

namespace tensord::test {
namespace {

namespace fs = std::filesystem;

const fs::path kFolder = TENSORD_SOURCE "/tests/format/quantised";
const std::string kWeight = "up.weight";

Words schemes() {
  Words names;
  for (const auto& file : fs::directory_iterator(kFolder)) {
    if (file.path().extension() == ".tar") names.push_back(file.path().stem());
  }
  std::ranges::sort(names);
  REQUIRE(names.size() > 10);
  return names;
}

/// Has the weight as its own library decodes it.
Checkpoint reference(const std::string& scheme) {
  return Client::connect("embedded:").open(kFolder / (scheme + ".safetensors"));
}

/// Not its bytes, because bitsandbytes' table for fp4 has 0 where its kernel has -0.
std::vector<float> values_of(const Tensor& tensor) {
  std::vector<float> values(tensor.size());
  convert(tensor.dtype(), tensor.bytes().data(), DType::f32,
          reinterpret_cast<std::byte*>(values.data()), std::ssize(values));
  return values;
}

Words names_of(const std::vector<Tensor>& tensors) {
  Words names;
  for (const Tensor& tensor : tensors) names.push_back(tensor.name());
  std::ranges::sort(names);
  return names;
}

struct Models : Served {
  Models() : Served(vectors(1, 8), {}, {.grpc = true}) {}

  /// As a folder.
  Checkpoint unpack(const std::string& scheme) const {
    fs::create_directory(root / scheme);
    REQUIRE(run({"tar", "xf", kFolder / (scheme + ".tar"), "-C", root / scheme}).code == 0);
    return open(scheme);
  }

  Checkpoint with_config(const std::string& scheme, const std::string& text) const {
    write_file(root / (scheme + "/config.json"), text);
    return open(scheme);
  }

  Checkpoint with_settings(const std::string& scheme, const std::string& settings) const {
    return with_config(scheme, R"({"quantization_config":)" + settings + "}");
  }
};

}  // namespace

TEST_CASE_FIXTURE(Models, "each scheme gives the weight that its own library does, everywhere") {
  const Daemon node({"--upstream", daemon.remote()});
  for (const std::string& scheme : schemes()) {
    INFO(scheme);
    const Tensor wanted = reference(scheme).get(kWeight);
    for (const Checkpoint& model :
         {unpack(scheme), Client::connect(daemon.remote()).open(scheme),
          node.connect().open(scheme),
          Client::connect("embedded:").open(kFolder / (scheme + ".tar"))}) {
      const Tensor got = model.get(kWeight, {.dtype = wanted.dtype()});
      CHECK(got.shape() == wanted.shape());
      CHECK((values_of(got) == values_of(wanted)));
      CHECK(names_of(model.load(kAsF32)) == Words{"norm.weight", kWeight});
      REQUIRE(model.quantised().size() == 1);
      CHECK(model.quantised()[0].shape == wanted.shape());
      CHECK(model.load().size() == model.names().size());
    }
  }
}

TEST_CASE_FIXTURE(Models,
                  "any slice, shard or derivation of a quantised weight is that of the whole") {
  std::mt19937 random(1);
  const auto below = [&](std::int64_t end) { return static_cast<std::int64_t>(random() % end); };
  const Daemon node({"--upstream", daemon.remote()});
  for (const std::string& scheme : schemes()) {
    const std::array both{unpack(scheme), node.connect().open(scheme)};
    const Checkpoint& model = both[0];
    const Checkpoint plain = reference(scheme);
    const TensorInfo& whole = plain.info(kWeight);
    const Derived fused =
        Derived::concat({Derived(kWeight).transpose(0, 1), Derived(kWeight).transpose(0, 1)}, 1);
    for (const Checkpoint& each : both) {
      CHECK((values_of(each.get(fused.cast(whole.dtype))) == values_of(plain.get(fused))));
    }
    for (int turn = 0; turn < 30; ++turn) {
      GetOptions how{.dtype = whole.dtype};
      for (const std::int64_t size : whole.shape) {
        const std::int64_t start = below(size);
        how.slice.emplace_back(
            Range{start, start + 1 + below(size - start), turn % 2 ? 1 : 1 + below(4)});
      }
      INFO(scheme, " ", to_string(how.slice));
      for (const Checkpoint& each : both) {
        CHECK((values_of(each.get(kWeight, how)) == values_of(plain.get(kWeight, how))));
      }
    }
    const Filter sharded{
        .dtype = whole.dtype, .include = {kWeight}, .shards = {{"up.*", {1, 1, 3}}}};
    CHECK((values_of(model.load(sharded).at(0)) == values_of(plain.load(sharded).at(0))));
  }
}

TEST_CASE_FIXTURE(Models, "an origin sends a node no more than the stored bytes") {
  const Daemon node({"--upstream", daemon.remote()});
  for (const std::string& scheme : schemes()) {
    INFO(scheme);
    std::uint64_t stored = 0;
    const Checkpoint model = unpack(scheme);
    for (const TensorInfo& tensor : model.tensors()) stored += tensor.bytes();
    const Checkpoint relayed = node.connect().open(scheme);
    const auto sent = [&] { return daemon.stat("delivered_bytes_total"); };
    const std::uint64_t before = sent();
    const Tensor weight = relayed.get(kWeight, {.dtype = DType::f32});
    CHECK(sent() - before <= stored);
    CHECK(stored < weight.bytes().size());

    // More pieces than one request names.
    std::vector<Derived> rows;
    for (std::int64_t i = 0; i < 100; ++i) {
      const std::int64_t row = i * 7 % weight.shape()[0];
      rows.push_back(Derived(kWeight).slice({Range{row, row + 1}}));
    }
    const Derived scattered = Derived::concat(rows, 0).cast(DType::f32);
    const std::uint64_t between = sent();
    const Tensor gathered = relayed.get(scattered);
    CHECK(sent() - between <= stored);
    CHECK((values_of(gathered) == values_of(model.get(scattered))));
  }
}

TEST_CASE_FIXTURE(Models, "a builder knows a quantised weight by its real name and shape") {
  const Checkpoint model = unpack("awq");
  const Tensor wanted = reference("awq").get(kWeight);
  const VarBuilder builder(model, wanted.dtype());
  CHECK(builder.contains(kWeight));
  CHECK((values_of(builder.get(kWeight, wanted.shape())) == values_of(wanted)));
  const Comparison found = builder.compare(model);
  CHECK(found.missing.size() + found.wrong_shape.size() == 0);
  CHECK(found.unused == Words{"norm.weight"});
  CHECK_FAILS(builder.get(kWeight, {48, 24}), invalid_argument, "has the shape [24, 48]");
}

TEST_CASE_FIXTURE(Models, "codes are cast only for a caller who asks for them unscaled") {
  const Checkpoint model = unpack("fp8-blocks");
  const Daemon node({"--upstream", daemon.remote()});
  for (const Checkpoint& each : {model, node.connect().open("fp8-blocks")}) {
    const auto largest = [&](bool scaled) {
      return std::ranges::max(
          values_of(each.get(kWeight, {.dtype = DType::f32, .scaled = scaled})));
    };
    CHECK(largest(true) < 5);
    CHECK(largest(false) == 448);
    CHECK(each.get(Derived(kWeight).transpose()).dtype() == DType::f8_e4m3);
    CHECK(each.load({.dtype = DType::f32, .scaled = false}).size() == 3);
    CHECK(names_of(each.load({.dtype = DType::f32, .include = {"*_inv"}})) ==
          Words{"up.weight_scale_inv"});
  }
  const Checkpoint packed = unpack("awq");
  CHECK_FAILS(packed.get("up.qweight", {.dtype = DType::f32}), invalid_argument, kWeight);
  CHECK_FAILS(packed.get(kWeight), tensor_not_found, "up.qweight");
  CHECK(packed.get("up.qweight", {.dtype = DType::f32, .scaled = false}).shape() == Shape{48, 3});
}

TEST_CASE_FIXTURE(Models, "a weight that cannot be decoded is an error that names the cause") {
  const Checkpoint first = unpack("gptq-4");
  const auto load = [&](const std::string& settings) {
    with_settings("gptq-4", settings).load(kAsF32);
  };
  CHECK_FAILS(load(R"({"quant_method":"hqq"})"), unsupported, "hqq");
  CHECK_FAILS(load(R"({"quant_method":"gptq","format":"marlin"})"), unsupported, "marlin");
  CHECK_FAILS(load(R"({"quant_method":"awq"})"), unsupported, "does not fit");
  CHECK_FAILS(load(R"({"quant_method":)"), unsupported, "malformed");
  CHECK_FAILS(load("null"), unsupported, "no config.json beside it has a quantization_config");
  CHECK(open("gptq-4").load().size() == first.names().size());

  unpack("ct-fp8-ragged");
  CHECK_FAILS(open("ct-fp8-ragged/codes.safetensors").load(kAsF32), unsupported, "another shard");
  CHECK_FAILS(with_config("ct-fp8-ragged", "{}").load(kAsF32), unsupported, "no size of block");

  unpack("gptq-8");
  std::string scales = read_file(root / "gptq-8/scales.safetensors");
  const std::size_t data = scales.find_first_not_of(' ', scales.find("}}") + 2);
  scales[data] = 1;  // The first of g_idx, which has one group.
  write_file(root / "gptq-8/scales.safetensors", scales);
  CHECK_FAILS(open("gptq-8").load(kAsF32), bad_checkpoint, "names the group 1");
}

TEST_CASE_FIXTURE(Models, "the scheme is part of the version, and the rest of config.json is not") {
  const Checkpoint first = unpack("gptq-4");
  const std::vector<float> wanted = values_of(first.get(kWeight, {.dtype = DType::f32}));
  const std::string settings =
      nlohmann::json::parse(read_file(root / "gptq-4/config.json"))["quantization_config"].dump(1);
  const Checkpoint other =
      with_settings("gptq-4", R"({"quant_method":"GPTQ","bits":4,"group_size":32})");
  CHECK(other.version() != first.version());
  CHECK((values_of(other.get(kWeight, {.dtype = DType::f32})) != wanted));
  CHECK((values_of(first.get(kWeight, {.dtype = DType::f32})) == wanted));

  const Checkpoint nested = with_config(
      "gptq-4", "\xef\xbb\xbf{\"limit\": Infinity,\r\n\"text_config\": {\"quantization_config\": " +
                    settings + "}}\r\n");
  CHECK((values_of(nested.get(kWeight, {.dtype = DType::f32})) == wanted));
  CHECK(with_settings("gptq-4", settings).version() == nested.version());
}

TEST_CASE_FIXTURE(Models, "tensorctl shows the scheme, and exports plain weights") {
  unpack("awq");
  const Words command{program("tensorctl"), "--endpoint", daemon.local()};
  const auto control = [&](const Words& words) {
    Words all = command;
    all.insert(all.end(), words.begin(), words.end());
    return run(all);
  };
  const auto listed = nlohmann::json::parse(control({"ls", "awq", kWeight, "--json"}).out);
  CHECK(listed["quantised"][0]["scheme"] == "awq");
  CHECK(control({"ls", "awq"}).out.find("up.weight  awq") != std::string::npos);
  REQUIRE(control({"export", "awq", "--dtype", "f16", "-o", root / "plain"}).code == 0);
  CHECK(open("plain").names().size() == 2);
  CHECK((values_of(open("plain").get(kWeight)) == values_of(reference("awq").get(kWeight))));
}

}  // namespace tensord::test
