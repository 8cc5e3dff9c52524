// How long versions stay open, on a fake source.

#include "store/source/catalog.h"

#include <random>
#include <set>

#include "tests/store/fake_source.h"
#include "tests/support/expect.h"

namespace tensord::test {
namespace {

struct FakeCatalog {
  explicit FakeCatalog(std::size_t max_files = 1000)
      : catalog(
            sources(), max_files, [this](const std::string& key) { gone.insert(key); },
            [](HolderId) { return "a test"; }, nullptr) {}

  std::vector<std::unique_ptr<Source>> sources() {
    std::vector<std::unique_ptr<Source>> all;
    all.push_back(std::make_unique<FakeSource>());
    source = static_cast<FakeSource*>(all[0].get());
    return all;
  }

  std::set<std::string> open_versions() const {
    std::set<std::string> versions;
    for (const auto& listing : catalog.open_checkpoints()) {
      versions.insert(listing.opened.snapshot->version());
    }
    return versions;
  }

  FakeSource* source = nullptr;
  std::set<std::string> gone;
  Catalog catalog;
};

}  // namespace

TEST_CASE_FIXTURE(FakeCatalog, "a version stays open while it is current or held, and whole") {
  struct Version {
    std::string name;
    bool is_open = false;
    bool is_broken = false;
    Fd hold{};
  };
  std::map<std::string, Version> model;
  const auto replace = [&](const std::string& name, Snapshot::State state) {
    std::string& version = source->versions[name];
    if (const auto snapshot = source->snapshots[version].lock()) snapshot->current_state = state;
    if (!version.empty()) model[version].is_broken = state == Snapshot::State::broken;
    version = "layout-" + std::to_string(model.size());
    model[version] = {name};
  };
  for (const char* name : {"a", "b", "c"}) replace(name, Snapshot::State::outdated);

  std::mt19937 random(3);
  std::set<std::string> expected_gone;
  for (int step = 0; step < 3000; ++step) {
    INFO("step ", step);
    const std::string name(1, static_cast<char>('a' + random() % 3));
    const std::string some =
        "layout-" +
        std::to_string(model.size() - 1 - random() % std::min<std::size_t>(model.size(), 8));
    Version& version = model.at(some);
    const bool is_current = source->versions[version.name] == some;
    switch (random() % 8) {
      case 0: replace(name, Snapshot::State::outdated); break;
      case 1: replace(name, Snapshot::State::broken); break;
      case 2: version.hold = {}; break;
      case 3:
      case 4:
        // Asking for a version that is gone opens the current one, to say what that is.
        if (!version.is_open) model[source->versions[version.name]].is_open = true;
        if (version.is_open) {
          version.hold = catalog.hold(catalog.open(version.name, some, {}), 1);
        } else {
          REQUIRE(!is_current);
          CHECK_FAILS(catalog.open(version.name, some, {}), changed, "is gone");
        }
        break;
      default:
        REQUIRE(catalog.open(name, "", {}).snapshot->version() == source->versions[name]);
        model[source->versions[name]].is_open = true;
    }

    catalog.sweep();
    std::set<std::string> expected_open;
    for (auto& [label, each] : model) {
      if (!each.is_open) continue;
      each.is_open = !each.is_broken && (each.hold || source->versions[each.name] == label);
      (each.is_open ? expected_open : expected_gone).insert(label);
    }
    REQUIRE(open_versions() == expected_open);
    REQUIRE(gone.size() == expected_gone.size());
  }
  CHECK(gone == expected_gone);
  CHECK(gone.size() > 100);
}

TEST_CASE("past the limit on files, the longest idle are closed, but not the held or the loaded") {
  FakeCatalog fake(8);
  const auto open = [&](int number) {
    const std::string name = std::to_string(number);
    fake.source->versions[name] = "layout-" + name;
    return fake.catalog.open(name, "", {});
  };
  const Fd hold = fake.catalog.hold(open(0), 1);
  fake.catalog.load(open(1));
  fake.catalog.add_alias("alias", open(1), {});
  for (int number = 2; number < 100; ++number) {
    open(number);
    open(2);
    CHECK(fake.catalog.size() <= 8);
  }
  for (const char* kept : {"layout-0", "layout-1", "layout-2", "layout-99"}) {
    CHECK(fake.open_versions().contains(kept));
  }
  CHECK(fake.catalog.open("alias", "", {}).name == "1");
  CHECK(fake.gone.empty());  // A closed version can be opened again, so its results stay.
}

}  // namespace tensord::test
