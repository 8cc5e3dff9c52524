// Pins, and seeing who shares what.
#include <fmt/core.h>

#include <nlohmann/json.hpp>
#include <sstream>

#include "tests/daemon/served.h"

namespace tensord::test {

namespace fs = std::filesystem;

TEST_CASE("a pin keeps a model through pressure and evict, until it is undone") {
  const Served served(vectors(4, kMiB), {"--cache-size", "32MiB"});
  write_sparse(served.root / "other", vectors(3, 5 * kMiB));
  const Client client = served.daemon.connect();
  CHECK_SAYS(served.daemon.ctl({"pin", "model:f32"}).out, "pinned 16.0 MiB");
  for (const char* name : {"t0", "t1", "t2"}) client.open("other").get(name);
  CHECK_FAILS(client.open("other").load(), out_of_memory, "pins: 16.0 MiB");
  CHECK_FAILS(client.pin("other"), out_of_memory, "--cache-size");
  CHECK(client.evict() == 10 * kMiB);
  CHECK(client.files().at(0).pins == Words{"f32"});
  CHECK(client.files().at(1).pins.empty());

  CHECK_FAILS(client.unpin("other"), invalid_argument, "is not pinned");
  CHECK(served.daemon.ctl({"unpin", served.path}).code == 0);
  CHECK(client.evict() == 16 * kMiB);
}

TEST_CASE("a pin follows its name to a new version, for which the old one makes way") {
  const TempDir root;
  for (const int version : {1, 2}) {
    write_sample(root / fmt::format("v{}/model.safetensors", version), vectors(4, kMiB), version);
  }
  const Daemon daemon({root.path(), "--cache-size", "20MiB", "--pin", "current:f32"});
  CHECK_SAYS(daemon.log(), "cannot pin \"current\"");
  for (const int version : {1, 2}) {
    fs::create_symlink(fmt::format("v{}", version), root / "next");
    fs::rename(root / "next", root / "current");
    const std::uint64_t built = 16 * kMiB * version;
    CHECK(eventually([&] {
      return daemon.stat("decoded_bytes_total") == built &&
             daemon.stat("pinned_bytes") == 16 * kMiB;
    }));
    daemon.connect().evict();
    CHECK(are_samples(daemon.connect().open("current").load(kAsF32), version));
    CHECK(daemon.stat("decoded_bytes_total") == built);
  }
}

TEST_CASE("files and clients show a rollout until it is complete") {
  const std::string name = "a/long/way/down/模型模型模型模型模型模型模型模型模型模型/to/the/model";
  const Served served;
  write_sample(served.root / name, served.tensors);
  const Baton baton;
  std::vector<Process> old_workers;
  for (int i = 0; i < 3; ++i) {
    old_workers.emplace_back([&] {
      const std::vector<Tensor> held = served.open(name).load(kAsF32);
      baton.pass();
      pause();
    });
    baton.take();
  }
  const Client client = served.daemon.connect();
  const std::string old_version = client.files().at(0).version;
  CHECK(client.files().at(0).clients == 3);
  replace_sample(served.root / name, served.tensors, 2);
  const std::vector<Tensor> held = client.load(name, "an alias that is rather long as well").load();
  REQUIRE(eventually([&] { return served.daemon.stat("checkpoints") == 1; }));

  const auto files = nlohmann::json::parse(served.daemon.ctl({"files", "--json"}).out)["files"];
  REQUIRE(files.size() == 2);
  CHECK((files[0]["outdated"] == false && files[0]["clients"] == 1));
  CHECK((files[1]["outdated"] == true && files[1]["clients"] == 3 &&
         files[1]["version"] == old_version));
  const std::string table = served.daemon.ctl({"files"}).out;
  CHECK_SAYS(table, "/to/the/model  " + old_version.substr(0, 8));
  CHECK_SAYS(table, "outdated");
  std::istringstream lines(table);
  // fmt pads by columns, so a line that it leaves alone has at least that many.
  for (std::string line; std::getline(lines, line);) CHECK(fmt::format("{:101}", line) != line);

  const std::vector<ClientInfo> clients = client.clients();
  const auto worker = std::ranges::find(clients, old_workers[0].pid(), &ClientInfo::pid);
  REQUIRE(worker != clients.end());
  CHECK_SAYS(worker->command, "daemon_test");
  REQUIRE(worker->holdings.size() == 1);
  CHECK(worker->holdings[0].dtypes == Words{"f32"});
  CHECK_SAYS(served.daemon.ctl({"clients"}).out,
             fmt::format("holds 16.0 KiB of {}, version {:.8} (outdated), as f32",
                         served.root / name, old_version));
  old_workers.clear();
  CHECK(eventually([&] { return client.files().size() == 1; }));
}

}  // namespace tensord::test
