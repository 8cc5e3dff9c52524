#include "tests/soak/chores.h"

#include <fmt/core.h>

#include <thread>

#include "store/base/bytes.h"
#include "store/base/digest.h"
#include "store/base/text.h"
#include "store/base/wait.h"
#include "tests/support/grid.h"

namespace tensord::test {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

constexpr std::int64_t kMi = 1 << 20;
constexpr int kTinyFiles = 600;

std::string digest_of(const Checkpoint& checkpoint) {
  Digest digest;
  for (const Tensor& tensor :
       checkpoint.load({}, {.call = patiently(), .on_skipped = [](auto&) {}})) {
    digest.add(tensor.name());
    digest.add(tensor.bytes());
  }
  return digest.text();
}

Client connect(const std::string& endpoint) {
  return Client::connect({.endpoint = endpoint, .wait = 60s});
}

Checkpoint open_at(const std::string& endpoint, const std::string& name) {
  return connect(endpoint).open(name, {.call = patiently()});
}

Checkpoint open_locally(const Errand& errand, const std::string& name) {
  return open_at(errand.daemon.local(), name);
}

Checkpoint open_either_way(const Errand& errand, const std::string& name) {
  return open_at(errand.random() % 2 ? errand.daemon.local() : errand.daemon.remote(), name);
}

/// Runs a call that is given too little time on purpose.
void hurry(const Errand& errand, const std::function<void(const CallOptions&)>& call) try {
  call({.deadline = std::chrono::steady_clock::now() + 1ms * (errand.random() % 300)});
} catch (const Error& error) {
  if (error.code() != ErrorCode::deadline_exceeded) throw;
}

void hold_most_of_the_budget(const Errand& errand) {
  std::vector<Request> requests(100 + errand.random() % 90);
  for (std::size_t i = 0; i < requests.size(); ++i) requests[i].name = fmt::format("t{}", i);
  const auto held = open_locally(errand, "ballast").get_many(requests, {.call = patiently()});
  std::this_thread::sleep_for(1ms * (errand.random() % 2000));
}

void get_many_remotely_at_once(const Errand& errand) {
  const Checkpoint model = open_at(errand.daemon.remote(), "model");
  at_once(50, [&](int i) {
    require(is_sample(model.get(fmt::format("t{}", i % 16), {.call = patiently()})), "it is right");
  });
}

void open_a_large_index(const Errand& errand) {
  const Checkpoint many = open_either_way(errand, fmt::format("many{}", errand.random() % 4));
  require(many.get("t299999", {.call = patiently()}).size() == 8, "its last tensor is there");
}

void slice_compressed_data(const Errand& errand) {
  const bool is_hdf5 = errand.random() % 2;
  const Checkpoint grid = open_either_way(errand, is_hdf5 ? "grid.h5" : "grid.npz");
  const std::int64_t first = errand.random() % 1024;
  at_once(is_hdf5 ? 32 : 4, [&](int i) { get_grid_rows(grid, first + 64 * i, 128, patiently()); });
}

void keep_shards(const Errand& errand) {
  const Checkpoint model = open_locally(errand, "model");
  std::vector<Tensor> kept;
  for (int i = 0; i < 100; ++i) {
    kept.push_back(model.get(fmt::format("t{}", i % 16),
                             {.shard = Shard{0, 0, 2 + i / 16}, .call = patiently()}));
    require(is_sample(kept.back()), "the shard is right");
  }
}

void open_without_end(const Errand& errand) {
  const Client client =
      connect(errand.random() % 2 ? errand.daemon.local() : errand.daemon.remote());
  std::vector<Checkpoint> open;
  try {
    for (int i = 0; i < kTinyFiles; ++i) {
      open.push_back(client.open(fmt::format("tiny/{}", i), {.call = patiently()}));
    }
  } catch (const Error& error) {
    if (error.code() != ErrorCode::limit) throw;
  }
}

void give_up_with_a_child(const Errand& errand) {
  const Checkpoint model = open_locally(errand, "model");
  const Process child([] { pause(); });
  hurry(errand,
        [&](const CallOptions& call) { model.load({.dtype = DType::f32}, {.call = call}); });
}

void give_up_on_a_hung_mount(const Errand& errand) {
  const auto& mount = errand.workshop.mount;
  if (!mount) return;
  const AtExit let_go([&] { mount->let_go(); });
  mount->set("hang");
  const Client client = connect(errand.daemon.local());
  hurry(errand, [&](const CallOptions& call) {
    client.open(mount->mount / "distant", {.call = call}).load({}, {.call = call});
  });
  std::this_thread::sleep_for(300ms);
}

void stop_a_warm(const Errand& errand) {
  const Process warming([&] {
    exec({program("tensorctl"), "--endpoint", errand.daemon.local(), "warm", "model", "--dtype",
          "f32"},
         [] {
           require(std::freopen("/dev/null", "w", stdout) && std::freopen("/dev/null", "w", stderr),
                   "it is quiet");
         });
  });
  std::this_thread::sleep_for(1ms * (errand.random() % 100));
  kill(warming.pid(), SIGSTOP);
  for (const Tensor& tensor :
       open_locally(errand, "model").load({.dtype = DType::f32}, {.call = patiently()})) {
    require(is_sample(tensor), "it is right");
  }
}

void look_up_rows(const Errand& errand) {
  const Checkpoint model = open_either_way(errand, "model");
  for (int i = 0; i < 300; ++i) {
    const Slice slice{Range{0, 1 + errand.random() % 4096}};
    require(is_sample(model.get("t3", {.slice = slice, .call = patiently()})), "the row is right");
  }
}

void look_at_the_daemon(const Errand& errand) {
  const Client client = connect(errand.daemon.local());
  require(!client.stats(patiently()).empty() && !client.clients(patiently()).empty(), "it answers");
  client.files(patiently());
}

void give_up_on_patterns(const Errand& errand) {
  Filter filter;
  for (int i = 0; i < 1024; ++i) filter.include.push_back(fmt::format("*?*x{}*", i));
  const Checkpoint many = open_either_way(errand, "many0");
  hurry(errand, [&](const CallOptions& call) { many.load(filter, {.call = call}); });
}

void read_every_format(const Errand& errand) {
  for (const auto& [name, digest] : errand.workshop.digests) {
    require(digest_of(open_either_way(errand, name)) == digest, name + " is right");
  }
}

void derive_and_share(const Errand& errand) {
  const Client client = connect(errand.daemon.local());
  const Checkpoint model = client.open("model", {.call = patiently()});
  Tensor own = model.get(Derived::concat({Derived("t1"), Derived("t2")}, 0), {.call = patiently()});
  const std::string stored =
      sample_bytes({"t1", DType::bf16, {2 * kMi}}) + sample_bytes({"t2", DType::bf16, {2 * kMi}});
  require(as_text(own.bytes()) == stored, "the derived tensor is right");
  own.mutable_bytes()[errand.random() % 64] ^= std::byte{1};
  require(
      as_text(client.share({&own, 1}, {.call = patiently()})[0].bytes()) == as_text(own.bytes()),
      "the shared tensor is right");
}

constexpr auto kChores = std::to_array<Chore>({
    {"hold most of the budget", hold_most_of_the_budget},
    {"50 remote gets at once", get_many_remotely_at_once},
    {"open 300,000 tensors", open_a_large_index},
    {"slice compressed data", slice_compressed_data},
    {"keep shards", keep_shards},
    {"open without end", open_without_end},
    {"give up, with a forked child", give_up_with_a_child},
    {"give up on a hung mount", give_up_on_a_hung_mount},
    {"stop a warm", stop_a_warm},
    {"look up rows", look_up_rows},
    {"look at the daemon", look_at_the_daemon},
    {"give up on 1,024 patterns", give_up_on_patterns},
    {"read every format", read_every_format},
    {"derive and share", derive_and_share},
});

}  // namespace

Workshop::Workshop() {
  write_sample(folder / "model", vectors(16, 2 * kMi));
  write_sparse(folder / "ballast", vectors(190, 2 * kMi));
  write_sparse(folder / "many0", vectors(300'000, 8));
  for (const char* copy : {"many1", "many2", "many3"}) fs::copy(folder / "many0", folder / copy);
  for (int i = 0; i < kTinyFiles; ++i)
    write_sample(folder / fmt::format("tiny/{}", i), vectors(1, 8));
  write_grid_npz(folder / "grid.npz", 4096, 4096);
  write_grid_hdf5(folder / "grid.h5", 4096, 2048, {512, 512});
  fs::copy(TENSORD_FIXTURES, folder / "formats");
  const Client embedded = Client::connect("embedded:");
  for (const std::string name :
       {"plain.safetensors", "blocks.gguf", "split-00001-of-00003.gguf", "views.pt",
        "views-deflated.pt", "views-legacy.pt", "script.pt", "pytorch_model.bin.index.json",
        "version1.npy", "stored.npz", "deflated.npz", "earliest.h5", "deflated.keras"}) {
    digests["formats/" + name] = digest_of(embedded.open(folder / ("formats/" + name)));
  }
  if (lacks_fuse()) return;
  write_grid_npz(mount.emplace().disk / "distant", 4096, 2048);
}

Words Workshop::roots() const {
  Words all{folder.path()};
  if (mount) all.push_back(mount->mount.path());
  return all;
}

std::span<const Chore> chores() { return kChores; }

CallOptions patiently() { return {.deadline = std::chrono::steady_clock::now() + 60s}; }

}  // namespace tensord::test
