// Which file a folder stands for, from the names in it.
#include "store/format/folder.h"

#include "tests/support/expect.h"

namespace tensord::test {
namespace {

std::string choose(const Names& files, const std::string& variant = "",
                   const std::string& config = "") {
  return choose_main_file(
      {files, has_checkpoint_extension, config, [](const auto&) { return Names(); }}, variant);
}

TEST_CASE("a folder resolves as the library that wrote it does") {
  const std::string unet = "diffusion_pytorch_model";
  // The first of each is the one to choose.
  for (const Names& files : std::vector<Names>{
           {"model.safetensors", "model.safetensors.index.json", "pytorch_model.bin",
            "tf_model.h5"},
           {"pytorch_model.bin.index.json", "tf_model.h5", "model.fp16.safetensors"},
           {unet + ".safetensors.index.json", unet + ".safetensors"},
           {unet + ".bin.index.json", unet + ".bin"},
           {"adapter_model.bin", "adapter_config.json", "pytorch_model.bin"},
           {"model.safetensors", "config.json", "adapter_config.json", "adapter_model.safetensors"},
           {"model.weights.h5", "config.json", "metadata.json"},
           {"m.weights.json", "m_00000.weights.h5", "m_00001.weights.h5"},
           {"m-00001-of-00002.gguf", "m-00002-of-00002.gguf"},
           {"m-00001-of-00001.bin"},
           {"b.safetensors", "a.pt", "model.onnx"},
           {"best.pt", "optimizer.pt", "scheduler.pt", "rng_state_3.pth", "scaler.pt"}}) {
    CHECK(choose(files) == files[0]);
    CHECK(choose({files.rbegin(), files.rend()}) == files[0]);
  }
  CHECK_FAILS(choose({"q4.gguf", "q8.gguf"}), invalid_argument, "\"q4.gguf\", \"q8.gguf\"");
  CHECK_FAILS(choose({"optimizer.bin", "rank0-of-8-optimizer.pt"}), checkpoint_not_found,
              "trainer's state");
}

TEST_CASE("config.json has a say") {
  const Names files{"model.safetensors", "diffusion_pytorch_model.bin", "b.safetensors"};
  CHECK(choose(files, "", R"({"x": NaN, "transformers_weights": "b.safetensors"})") == files[2]);
  CHECK(choose(files, "", R"({"_diffusers_version": "0.30"})") == files[1]);
  CHECK(choose(files, "", R"({"transformers_weights": null})") == files[0]);
  CHECK(choose(files, "", "transformers_weights") == files[0]);
  CHECK_FAILS(choose(files, "", R"({"transformers_weights": "../b"})"), bad_checkpoint, "outside");
}

TEST_CASE("a variant is chosen by name, or by being the only one") {
  const Names sharded{"model.safetensors.index.fp16.json", "model.fp16-00001-of-00002.safetensors",
                      "model.fp16-00002-of-00002.safetensors"};
  CHECK(choose(sharded) == sharded[0]);
  CHECK(main_files(sharded, has_checkpoint_extension) == Names{sharded[0]});
  CHECK(choose({"model.fp16.safetensors", sharded[0]}) == "model.fp16.safetensors");
  const std::string older = "diffusion_pytorch_model.safetensors.fp16.index.json";
  CHECK(choose({older, "diffusion_pytorch_model.safetensors"}, "fp16") == older);

  const Names two{sharded[0], sharded[1], "pytorch_model.non_ema.bin"};
  CHECK(choose(two, "non_ema") == two[2]);
  CHECK_FAILS(choose(two), invalid_argument, "Choose one of them: \"fp16\", \"non_ema\"");
  CHECK_FAILS(choose(two, "bf16"), invalid_argument, "Its variants: \"fp16\", \"non_ema\"");
  CHECK_FAILS(choose({"model.safetensors"}, "bf16"), invalid_argument, "Its variants: none");
}

TEST_CASE("one shard of several never stands for a folder") {
  for (const std::string shard :
       {"model-00001-of-00002.safetensors", "model.fp16-00001-of-00002.safetensors", "m-1-of-2.bin",
        "m-000001-of-000163.pt", "m-00000-of-00001.safetensors", "m_2_of_3.npz",
        "m-00002-of-00002.gguf", "m_00000.weights.h5"}) {
    CHECK_FAILS(choose({shard}), bad_checkpoint, shard);
    CHECK_FAILS(choose({shard, "config.json", "adapter_model.safetensors"}), bad_checkpoint,
                "shards");
  }
}

TEST_CASE("a folder of another format is named, or leads to the file that explains it") {
  CHECK(choose({"config.json", "model.onnx", "model_fp16.onnx"}) == "model.onnx");
  CHECK(choose({"best.pt", "model.onnx"}) == "best.pt");
  const auto is_undamaged = [](const std::string& name) { return name != "best.pt"; };
  CHECK(choose_main_file({{"best.pt", "model.onnx"}, is_undamaged}, "") == "best.pt");
  CHECK(choose({"fingerprint.pb", "saved_model.pb"}) == "saved_model.pb");
  CHECK(choose({"checkpoint", "m.ckpt.data-00000-of-00001", "m.ckpt.index"}) == "m.ckpt.index");
  CHECK(choose({"__0_0.distcp", ".metadata", "__1_0.distcp"}) == ".metadata");
  CHECK_FAILS(choose({"__0_0.distcp"}), bad_checkpoint, "lacks its .metadata");
  CHECK_FAILS(choose({"data.pkl", "version"}), bad_checkpoint, "unzipped");
  CHECK_FAILS(choose({"README.md"}), checkpoint_not_found, "no checkpoint");
}

}  // namespace
}  // namespace tensord::test
