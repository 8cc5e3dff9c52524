#include <fcntl.h>
#include <unistd.h>

#include <nlohmann/json.hpp>

#include "tests/daemon/served.h"

namespace tensord::test {
namespace {

namespace fs = std::filesystem;

struct Cli : Served {
  Cli()
      : Served({{"w", DType::bf16, {4, 300}},
                {"层\\u001b[2J", DType::bf16, {2}},
                {"n", DType::i64, {}}}) {}

  std::string out(const Words& words) const {
    const Output output = daemon.ctl(words);
    INFO(output.err);
    CHECK(output.code == 0);
    return output.out;
  }

  nlohmann::json json(Words words) const {
    words.emplace_back("--json");
    return nlohmann::json::parse(out(words));
  }

  std::string err(int code, const Words& words) const {
    const Output output = daemon.ctl(words);
    CHECK(output.code == code);
    CHECK(output.out.empty());
    return output.err;
  }
};

}  // namespace

TEST_CASE_FIXTURE(Cli, "ls shows checkpoints without opening them, and tensors in columns") {
  write_file(root / "a/b.safetensors", "not read");
  write_file(root / "a/notes.txt", "");
  CHECK(out({"ls"}) == "a/b.safetensors\n");
  CHECK(json({"files"})["files"].empty());
  CHECK_SAYS(out({"ls", "model"}),
             "NAME       DTYPE  SHAPE         SIZE\n"
             "w          bf16   [4, 300]  2.34 KiB\n"
             "层\\x1b[2J  bf16   [2]            4 B\n"
             "n          i64    []             8 B\n3 tensors");
  CHECK(json({"ls", "model", "w*"})["tensors"].dump() ==
        R"([{"dtype":"bf16","name":"w","shape":[4,300]}])");
  CHECK(json({"ls", "model"})["tensors"][1]["name"] == "层\x1b[2J");
  CHECK(json({"files"})["files"][0]["tensors"] == 3);
}

TEST_CASE_FIXTURE(Cli, "get previews, writes bytes, or saves a NumPy file") {
  const std::string bytes = sample_bytes(tensors[0]);
  CHECK((out({"get", "model", "w", "--raw"}) == bytes));
  CHECK(out({"get", "model", "w", "--slice", "-1,-2:", "--raw"}) == bytes.substr(bytes.size() - 4));
  CHECK_SAYS(out({"get", "model", "w"}), "and 1,168 more");
  CHECK(json({"get", "model", "n"})["first_values"][0] == open().get("n").span<std::int64_t>()[0]);
  CHECK_SAYS(err(1, {"get", "model", "w", "-o", root / "w.npy"}), "--dtype f32");
  CHECK(!fs::exists(root / "w.npy"));
  out({"get", "model", "w", "--dtype", "f32", "-o", root / "w.npy"});
  CHECK(
      (bytes_of(open("w.npy").get("tensor")) == bytes_of(open().get("w", {.dtype = DType::f32}))));
}

TEST_CASE_FIXTURE(Cli, "a failure exits with 1, and wrong usage with 2") {
  CHECK_SAYS(err(1, {"get", "model", "W"}), "nearest names: \"w\"");
  CHECK_SAYS(err(1, {"ls", "absent"}), "absent");
  CHECK_SAYS(err(2, {"get", "model"}), "NAME");
  CHECK_SAYS(err(2, {"get", "model", "w", "--dtype", "f33"}), "f33");
  CHECK_SAYS(err(2, {"get", "model", "w", "--slice", "1:x"}), "1:x");
  CHECK_SAYS(err(2, {"frobnicate"}), "no command \"frobnicate\"");
  CHECK_SAYS(out({"get", "--help"}), "Example");
}

TEST_CASE_FIXTURE(Cli, "a slip is an error that says what may have been meant") {
  for (const char* name : {"llama-7b", "mistral"})
    write_sample(root.path() / name / "model.safetensors", tensors);
  CHECK_SAYS(err(1, {"warm", "lama-7b"}), "nearest names: \"llama-7b\"");
  CHECK_SAYS(err(1, {"pin", "Mistral"}), "nearest names: \"mistral\"");
  CHECK_SAYS(err(2, {"stat"}), "The nearest: \"stats\"");
  for (const Words& words : {Words{"ls", "model", "x*"}, Words{"warm", "model", "--exclude", "x*"},
                             Words{"warm", "model", "--include", "w", "--include", "x*"},
                             Words{"warm", "model", "--shard", "x*=0", "--world-size", "2"}}) {
    CHECK_SAYS(err(1, words), "no tensor matches \"x*\"");
  }
  CHECK_SAYS(err(1, {"load", "mistral", "--as", "llama-7b"}), "would hide the checkpoint");
  CHECK(open("llama-7b").path() == root / "llama-7b");
  CHECK_SAYS(err(2, {"warm", "model:f32", "--dtype", "f16"}), "differs");
  CHECK_SAYS(err(2, {"warm", "model", "--shard", "w", "--world-size", "2"}), "GLOB=DIM");

  const Output raw =
      run({program("tensorctl"), "--endpoint", daemon.local(), "get", "model", "w", "--raw"},
          [] { dup2(posix_openpt(O_RDWR | O_NOCTTY), STDOUT_FILENO); });
  CHECK_SAYS(raw.err, "binary data to the terminal");
}

TEST_CASE_FIXTURE(Cli, "warm takes a dtype after the name, and builds each rank's shards") {
  CHECK(json({"warm", "model:f32", "--include", "w", "--shard", "w=-1", "--world-size",
              "3"})["bytes"] == 4800);
  for (int rank = 0; rank < 3; ++rank)
    open().get("w", {.dtype = DType::f32, .shard = Shard{1, rank, 3}});
  CHECK(daemon.stat("misses_total") == 3);
  CHECK(json({"warm", "model", "--include", "w", "--shard", "w=0", "--world-size", "2", "--rank",
              "1"})["bytes"] == 1200);
}

TEST_CASE_FIXTURE(Cli, "load, warm, evict and unload manage the daemon") {
  out({"load", "model", "--as", "best"});
  CHECK(json({"warm", "best", "--dtype", "f32", "--include", "w"})["bytes"] == 4800);
  CHECK(json({"files"})["files"][0]["aliases"][0] == "best");
  CHECK(json({"files"})["files"][0]["decoded_bytes"] == 8192);
  {
    const Tensor held = open("best").get("w", {.dtype = DType::f32});
    CHECK(json({"stats"})["hits_total"] == 1);
    CHECK_SAYS(out({"clients"}), "8.00 KiB");
    CHECK(json({"evict"})["freed_bytes"] == 0);
  }
  CHECK(json({"evict", "best"})["freed_bytes"] == 8192);
  out({"unload", "best"});
  CHECK(json({"files"})["files"].empty());
  CHECK_FAILS(open("best"), checkpoint_not_found, "best");
}

TEST_CASE_FIXTURE(Cli, "export writes safetensors whole, and never over its source") {
  out({"export", "model", "-o", root / "out", "--dtype", "f32", "--exclude", "层*"});
  const Checkpoint exported = open("out");
  CHECK(exported.names() == Words{"n", "w"});  // The widest first, so that all are aligned.
  CHECK(exported.info("w").dtype == DType::f32);
  CHECK(is_sample(exported.get("w")));
  CHECK(bytes_of(exported.get("n")) == sample_bytes(tensors[2]));

  const std::string before = read_file(path);
  fs::create_symlink("model", root / "link");
  CHECK_SAYS(err(1, {"export", "model", "-o", path}), "the source itself");
  CHECK_SAYS(err(1, {"export", "model", "-o", root / "link"}), "the source itself");
  CHECK_SAYS(err(1, {"export", "model", "-o", root / "out", "--include", "none"}), "no tensor");
  CHECK((read_file(path) == before));
  CHECK(open("out").version() == exported.version());
  CHECK(std::distance(fs::directory_iterator(root.path()), {}) == 3);
}

TEST_CASE_FIXTURE(Cli, "every command takes a path from the working folder") {
  const auto enter_parent = [&] { fs::current_path(root.path().parent_path()); };
  for (const char* command : {"ls", "verify", "load", "warm", "evict", "unload"}) {
    const Output output = run({program("tensorctl"), "--endpoint", daemon.local(), command,
                               root.path().filename() / "model"},
                              enter_parent);
    CHECK_MESSAGE(output.code == 0, command, ": ", output.err);
  }
  CHECK(daemon.stat("checkpoints") == 0);
}

TEST_CASE_FIXTURE(Cli, "verify prints each tensor's SHA-256") {
  write_file(root / "abc",
             safetensors_bytes(R"({"none":{"dtype":"U8","shape":[0],"data_offsets":[0,0]},)"
                               R"("abc":{"dtype":"U8","shape":[3],"data_offsets":[0,3]}})",
                               "abc"));
  CHECK(out({"verify", "abc"}) ==
        "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855  none\n"
        "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad  abc\n"
        "ok: 2 tensors, 3 B\n");
}

}  // namespace tensord::test
