// What a checkpoint's name means: Hugging Face ids, and relative paths.
#include <unistd.h>

#include "tests/daemon/served.h"

namespace tensord::test {
namespace {

namespace fs = std::filesystem;

/// A home folder whose cache has org/model at two commits, with the seeds 1 and 2.
struct Hub {
  Hub() {
    for (const std::uint64_t seed : {1, 2}) {
      const std::string blob = "blobs/" + std::to_string(seed);
      write_sample(repository / blob, vectors(1, 8), seed);
      fs::create_directories(snapshot(seed));
      fs::create_symlink("../../" + blob, snapshot(seed) / "model.safetensors");
    }
    write_file(repository / "refs/main", snapshot(1).filename().native());
    write_file(repository / "refs/refs/pr/7", snapshot(2).filename().native() + "\n");
  }

  fs::path snapshot(std::uint64_t seed) const {
    return repository / "snapshots" / std::string(40, static_cast<char>('a' + seed - 1));
  }

  const TempDir home;
  const fs::path cache = home.path() / ".cache/huggingface/hub";
  const fs::path repository = cache / "models--org--model";
};

}  // namespace

TEST_CASE_FIXTURE(Hub, "an id names a model in a cache, wherever the root is") {
  fs::path root;
  SUBCASE("above the cache") { root = home.path(); }
  SUBCASE("the cache") { root = cache; }
  SUBCASE("the repository") { root = repository; }
  const Daemon daemon({root});
  const Client client = daemon.connect();
  const Words listed{"org/model/model.safetensors", "org/model@bbbbbbbbbbbb/model.safetensors"};
  REQUIRE(client.checkpoints() == listed);
  for (const std::string& name : {listed[0], {"org/model"}, {"org/model/"}, {"org/model@main"}}) {
    CHECK(are_samples(client.open(name).load(), 1));
  }
  for (const std::string& name :
       {listed[1], {"org/model@refs/pr/7"}, "org/model@" + std::string(40, 'b')}) {
    CHECK(are_samples(client.open(name).load(), 2));
  }
  CHECK_SAYS(daemon.ctl({"files"}).out, "org/model@bbbbbbbbbbbb ");
  CHECK(client.evict("org/model") > 0);
  for (const char* name : {"org/other", "org/model@v9", "org/model@b", "org/model@"}) {
    CHECK_FAILS(client.open(name), checkpoint_not_found, "downloaded model");
  }
}

TEST_CASE_FIXTURE(Hub, "an id leads to nothing outside the roots") {
  const Daemon daemon({snapshot(2)});
  CHECK(are_samples(daemon.connect().open("org/model@refs/pr/7").load(), 2));
  CHECK_FAILS(daemon.connect().open("org/model"), checkpoint_not_found, "roots");
}

TEST_CASE_FIXTURE(Hub, "the embedded store knows the user's own cache") {
  const Output output = run({program("tensorctl"), "--endpoint", "embedded:", "ls", "org/model"},
                            [&] { setenv("HF_HUB_CACHE", cache.c_str(), 1); });
  CHECK_SAYS(output.out, "1 tensor");
}

TEST_CASE("a relative path is the worker's own file if it has one, and never another") {
  const Served served;
  write_sample(served.root / "new/model", served.tensors, 2);
  write_sample(served.root / "folder/model.safetensors", served.tensors);
  const TempDir outside;
  write_sample(outside / "model", served.tensors, 3);
  write_file(outside / "folder/config.json", "{}");
  fs::create_symlink(served.root / "new", outside / "link");

  const Client client = served.daemon.connect();
  const fs::path earlier = fs::current_path();
  fs::current_path(served.root / "new");
  CHECK(are_samples(client.open("model").load(), 2));
  CHECK(are_samples(client.load("model").load(), 2));
  CHECK(are_samples(client.open("../model").load(), 1));
  CHECK(are_samples(client.open("new/model").load(), 2));
  fs::current_path(outside.path());
  CHECK_FAILS(client.open("model"), permission_denied, "is in the working folder, and");
  CHECK_FAILS(client.evict("model"), permission_denied, "is in the working folder, and");
  CHECK(are_samples(client.open("folder").load(), 1));
  CHECK(are_samples(client.open("link/model").load(), 2));
  CHECK(are_samples(client.open("link/../model").load(), 1));
  fs::current_path(earlier);
}

}  // namespace tensord::test
