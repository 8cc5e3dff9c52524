// VarBuilder, WeightMap and DLPack.
#include <dlpack/dlpack.h>

#include <algorithm>

#include "tensord/tensord.h"
#include "tests/daemon/served.h"

namespace tensord::test {
namespace {

struct Model : Served {
  Model()
      : Served({{"layers.3.qkv", DType::bf16, {16, 4}},
                {"norm", DType::bf16, {4}},
                {"steps", DType::u8, {1}},
                {"/Constant_1", DType::bf16, {1}},
                {"a.Unsqueeze_2", DType::bf16, {1}}}) {}
};

}  // namespace

TEST_CASE_FIXTURE(Model, "a builder joins prefixes, checks shapes and renames") {
  const VarBuilder vb(open());
  const VarBuilder layer = vb / "layers" / 3;
  CHECK(layer.prefix() == vb.pp("layers").pp(std::size_t{3}).prefix());
  CHECK((layer.contains("qkv") && !vb.contains("qkv")));
  const Tensor qkv = layer.get("qkv", {16, 4});
  CHECK((qkv.dtype() == DType::f32 && is_sample(qkv)));
  CHECK(vb.with_dtype(DType::bf16).get("norm", {4}).dtype() == DType::bf16);
  CHECK_FAILS(layer.get("qkv", {4, 16}), invalid_argument,
              "[16, 4], but the model expects [4, 16]");
  CHECK_FAILS(vb.get("nrom", {4}), tensor_not_found, "\"norm\"");
  const VarBuilder renamed = vb.renamed([](const std::string& path) { return path.substr(6); });
  CHECK(is_sample((renamed / "model").get("norm", {4})));

  const Shard shard{0, 1, 2, 2, {8, 4, 4}};
  const Tensor part = layer.get("qkv", {16, 4}, shard);
  const std::string rows = bytes_of(qkv);
  CHECK(bytes_of(part) ==
        rows.substr(4 * 16, 4 * 16) + rows.substr(10 * 16, 2 * 16) + rows.substr(14 * 16));
  CHECK_FAILS(layer.get("qkv", {8, 4}, Shard{0, 1, 2}), invalid_argument, "[16, 4]");
}

TEST_CASE_FIXTURE(Model,
                  "a builder with no checkpoint gives zeros, and records what was asked for") {
  const VarBuilder vb(DType::bf16);
  const Tensor zeros = (vb / "layers" / 3).get("qkv", {16, 4}, Shard{1, 0, 2});
  CHECK(zeros.shape() == Shape{16, 2});
  CHECK(bytes_of(zeros) == std::string(64, '\0'));
  vb.get("norm", {4});
  vb.get("norm", {4});
  REQUIRE(vb.variables().size() == 2);
  CHECK(vb.variables()[0].path == "layers.3.qkv");

  const Checkpoint checkpoint = open();
  const std::vector<Tensor> fetched = vb.fetch(checkpoint);
  CHECK((fetched[0].shape() == Shape{16, 2} && is_sample(fetched[1])));

  vb.get("bias", {4});
  vb.get("steps", {2});
  const Comparison comparison = vb.compare(checkpoint);
  CHECK(comparison.missing == Words{"bias"});
  CHECK(comparison.wrong_shape == Words{"steps"});
  CHECK(comparison.unused == Words{"/Constant_1", "a.Unsqueeze_2"});
}

TEST_CASE("a builder fuses matrices, and a shard takes its share of each") {
  const Served served({{"attn.q", DType::bf16, {4, 2}}, {"attn.k", DType::bf16, {2, 2}}});
  const std::string q = sample_bytes(served.tensors[0]);
  const std::string k = sample_bytes(served.tensors[1]);
  const std::vector<std::pair<std::string, Shape>> parts{{"q", {4, 2}}, {"k", {2, 2}}};
  const VarBuilder attention = VarBuilder(served.open(), DType::bf16) / "attn";
  const Tensor fused = attention.get_fused(parts);
  CHECK((fused.name() == "attn.q+attn.k" && fused.shape() == Shape{6, 2} &&
         bytes_of(fused) == q + k));
  CHECK(bytes_of(attention.get_fused(parts, 0, Shard{0, 1, 2})) == q.substr(8) + k.substr(4));
  CHECK_FAILS(attention.get_fused(parts, 1), invalid_argument, "[4, 2] and [2, 2]");
  CHECK_FAILS(attention.get_fused({{"q", {4, 2}}, {"k", {3, 2}}}), invalid_argument,
              "expects [3, 2]");

  const VarBuilder dry = VarBuilder(DType::bf16) / "attn";
  CHECK(dry.get_fused(parts, -2).shape() == Shape{6, 2});
  CHECK(dry.compare(served.open()).unused.empty());
  CHECK(bytes_of(dry.fetch(served.open()).at(0)) == q + k);
}

TEST_CASE_FIXTURE(Model, "each weight map is a fresh one, all f32, over the same memory") {
  const Checkpoint checkpoint = open();
  WeightMap first(checkpoint);
  CHECK(first.size() == 5);
  CHECK(first.at("steps").span<float>()[0] == checkpoint.get("steps").span<std::uint8_t>()[0]);
  first.take("norm").mutable_span<float>()[0] = 7;
  CHECK_FAILS(first.take("norm"), tensor_not_found, "taken");

  const std::uint64_t decoded = daemon.stat("decoded_bytes_total");
  const WeightMap second(checkpoint, {.exclude = {"steps"}, .drop_onnx_helpers = true});
  CHECK(second.size() == 2);
  CHECK(is_sample(second.at("norm")));
  CHECK(daemon.stat("decoded_bytes_total") == decoded);
}

TEST_CASE_FIXTURE(Model, "a DLPack export holds the memory until its deleter runs") {
  DLManagedTensor* managed = to_dlpack(open().get("layers.3.qkv"));
  const DLTensor& view = managed->dl_tensor;
  CHECK((view.ndim == 2 && view.shape[0] == 16 && view.dtype.code == kDLBfloat &&
         view.dtype.bits == 16));
  CHECK(std::string(static_cast<const char*>(view.data), 128) == sample_bytes(tensors[0]));
  CHECK(daemon.stat("held_bytes") > 0);
  managed->deleter(managed);
  CHECK(daemon.stat("held_bytes") == 0);
  CHECK_FAILS(to_dlpack(Tensor::zeros("q", DType::q4_0, {32})), unsupported, "q4_0");
}

}  // namespace tensord::test
