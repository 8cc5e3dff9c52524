// Usage: tensord-soak [SECONDS [SEED]]
//
// The daemon has a cgroup of 1 GiB and 1,024 descriptors. 32 workers on both transports ask for
// random tensors, while workers are killed, files are replaced, the daemon is restarted, and others
// do the chores of chores.cc. Every result is checked. Afterwards each chore must succeed, and the
// daemon must end with the descriptors, mappings and memory that it began with.
#include <fmt/core.h>
#include <sys/mman.h>

#include <atomic>
#include <deque>
#include <random>
#include <thread>

#include "store/base/text.h"
#include "tests/soak/chores.h"
#include "tests/support/memory_group.h"

namespace tensord::test {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

constexpr int kWorkers = 32;
constexpr int kChoresAtOnce = 4;
constexpr int kFiles = 8;

/// In memory that all the processes share.
struct Tally {
  std::atomic<std::uint64_t> tensors;
  std::atomic<std::uint64_t> bytes;
  std::atomic<std::uint64_t> refused_for_change;
  std::atomic<std::uint64_t> refused_for_memory;
  /// By chore.
  std::array<std::atomic<std::uint64_t>, 32> done;
  std::array<std::atomic<std::uint64_t>, 32> refused;
};

bool is_shortage(const Error& error) {
  return error.code() == ErrorCode::out_of_memory || error.code() == ErrorCode::limit;
}

/// A file's seed is also the length of its tensor "seed", so its index says what its values must
/// be.
std::vector<Spec> contents(std::int64_t seed) {
  std::vector<Spec> tensors{{"seed", DType::u8, {8 * seed}}};
  for (int i = 0; i < 24; ++i)
    tensors.push_back({fmt::format("t{}", i), DType::bf16, {64, 8 << i % 12}});
  return tensors;
}

std::vector<Tensor> ask(const Checkpoint& checkpoint, std::mt19937& random,
                        const CallOptions& call) {
  const DType dtype = random() % 2 ? DType::f32 : DType::bf16;
  const std::string name = fmt::format("t{}", random() % 24);
  // A sample's first rows are a sample too.
  switch (random() % 4) {
    case 0: return checkpoint.load({.dtype = dtype, .include = {name + "*"}}, {.call = call});
    case 1: return {checkpoint.get(name, {.dtype = dtype, .shard = Shard{0, 0, 3}, .call = call})};
    default: return {checkpoint.get(name, {.dtype = dtype, .call = call})};
  }
}

/// Runs until it is killed. Any wrong byte, unexpected error or hang ends it.
void work(const std::string& endpoint, std::uint32_t seed, Tally& tally) {
  std::mt19937 random(seed);
  const Client client = Client::connect({.endpoint = endpoint, .wait = 60s});
  std::deque<std::pair<Tensor, std::uint64_t>> kept;
  while (true) {
    const CallOptions call = patiently();
    try {
      const Checkpoint checkpoint = client.open(std::to_string(random() % kFiles), {.call = call});
      const std::uint64_t version = checkpoint.info("seed", call).shape[0] / 8;
      for (std::uint32_t left = 1 + random() % 8; left > 0; --left) {
        for (Tensor& tensor : ask(checkpoint, random, call)) {
          require(is_sample(tensor, version), tensor.name() + " is right");
          ++tally.tensors;
          tally.bytes += tensor.bytes().size();
          if (random() % 8 == 0)
            tensor.mutable_bytes()[0] ^= std::byte{1};
          else if (random() % 8 == 0)
            kept.emplace_back(std::move(tensor), version);
        }
      }
    } catch (const Error& error) {
      const bool is_change =
          error.code() == ErrorCode::changed || error.code() == ErrorCode::bad_checkpoint;
      if (!is_change && !is_shortage(error)) throw;
      ++(is_change ? tally.refused_for_change : tally.refused_for_memory);
      std::this_thread::sleep_for(5ms);
    }
    for (; kept.size() > random() % 2; kept.pop_front()) {
      require(is_sample(kept.front().first, kept.front().second),
              "a tensor in hand stays as it was");
    }
  }
}

Process start_chore(std::size_t number, const Workshop& workshop, const Daemon& daemon,
                    std::uint32_t seed, Tally& tally) {
  return Process([&] {
    std::mt19937 random(seed);
    try {
      chores()[number].run({workshop, daemon, random});
      ++tally.done[number];
    } catch (const Error& error) {
      require(is_shortage(error), fmt::format("{} works: {}", chores()[number].name, error.what()));
      ++tally.refused[number];
    }
  });
}

struct Footprint {
  explicit Footprint(const Daemon& daemon, const TempDir& root)
      : descriptors(descriptors_of(daemon.pid())),
        mappings(mappings_of(daemon.pid(), root.path()) + mappings_of(daemon.pid(), "memfd:")),
        resident(memory_of(daemon.pid(), "RssAnon")) {}

  std::string text() const {
    return fmt::format("{} descriptors, {} mappings of files and segments, {} private", descriptors,
                       mappings, human_bytes(resident));
  }

  std::size_t descriptors;
  std::size_t mappings;
  std::uint64_t resident;
};

void soak(std::chrono::seconds length, std::uint32_t seed) {
  auto& tally =
      *new (mmap(nullptr, sizeof(Tally), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0))
          Tally{};
  const TempDir root;
  std::int64_t versions = 0;
  for (int i = 0; i < kFiles; ++i, ++versions)
    write_sample(root / std::to_string(i), contents(versions), versions);
  const Workshop workshop;
  std::optional<MemoryGroup> group;
  const Keeper keeper;
  Words arguments = workshop.roots();
  arguments.insert(arguments.begin(), {"--keeper", keeper.socket(), root.path()});
  if (const std::string obstacle = MemoryGroup::obstacle(); obstacle.empty()) {
    group.emplace(1 << 30);
  } else {
    fmt::print("a budget stands in for the cgroup: {}\n", obstacle);
    arguments.insert(arguments.end(), {"--cache-size", "819MiB"});
  }
  Daemon daemon(arguments, {.grpc = true, .prepare = [&] {
                              if (group) group->enter();
                              limit_descriptors(1024);
                            }});
  const Footprint before(daemon, root);

  std::mt19937 random(seed);
  std::vector<std::optional<Process>> workers(kWorkers);
  const auto start = [&](std::size_t i) {
    const std::uint32_t own_seed = random();
    workers[i].emplace([&] { work(i % 2 ? daemon.remote() : daemon.local(), own_seed, tally); });
  };
  for (std::size_t i = 0; i < workers.size(); ++i) start(i);
  std::vector<std::optional<Process>> errands(kChoresAtOnce);
  int kills = 0;
  int restarts = 0;
  auto next_restart = Clock::now() + std::min<std::chrono::seconds>(length / 3, 20s);
  for (const auto end = Clock::now() + length; Clock::now() < end;) {
    std::this_thread::sleep_for(1ms * (random() % 200));
    require(daemon.is_running(), "the daemon lives");
    for (auto& worker : workers) require(worker->is_running(), "no worker fails");
    if (Clock::now() > next_restart) {
      const int signal = ++restarts % 2 ? SIGKILL : SIGTERM;
      require(daemon.stop(signal) == (signal == SIGKILL ? 128 + SIGKILL : 0), "the daemon stops");
      daemon.start();
      next_restart = Clock::now() + 1s * (random() % 40);
    }
    for (auto& errand : errands) {
      if (errand && errand->is_running()) continue;
      require(!errand || errand->wait() == 0, "no chore fails");
      errand.emplace(start_chore(random() % chores().size(), workshop, daemon, random(), tally));
    }
    const std::string file = root / std::to_string(random() % kFiles);
    if (random() % 2) {
      start(random() % kWorkers);
      ++kills;
      continue;
    }
    ++versions;
    (random() % 2 ? write_sample : replace_sample)(file, contents(versions), versions);
  }
  workers.clear();
  for (auto& errand : errands) require(errand->wait() == 0, "no chore fails");

  fmt::print(
      "{} s, {} workers, {} tensors ({}) checked, {} kills, {} files replaced, {} "
      "restarts\n"
      "refused: {} for a changed file, {} for memory or descriptors\n",
      length.count(), kWorkers, with_commas(tally.tensors), human_bytes(tally.bytes), kills,
      versions - kFiles, restarts, with_commas(tally.refused_for_change),
      with_commas(tally.refused_for_memory));
  require(tally.tensors > tally.refused_for_change + tally.refused_for_memory,
          "most requests succeed");

  for (std::size_t i = 0; i < chores().size(); ++i) {
    fmt::print("{}: {} done, {} refused\n", chores()[i].name, tally.done[i].load(),
               tally.refused[i].load());
    const std::uint64_t done = tally.done[i];
    require(start_chore(i, workshop, daemon, random(), tally).wait() == 0 && tally.done[i] > done,
            "each chore succeeds afterwards");
  }
  require(!group || group->kills() == 0, "the kernel kills nothing");

  // With its files gone, the daemon must let go of them by itself.
  for (int i = 0; i < kFiles; ++i) std::filesystem::remove(root / std::to_string(i));
  std::filesystem::remove_all(workshop.folder.path());
  if (workshop.mount) daemon.connect().unload(workshop.mount->mount / "distant");
  const bool is_back = eventually([&] {
    const Footprint now(daemon, root);
    // What workers shared has no file, and stays. So does the note of names for the next daemon.
    return now.descriptors <= before.descriptors + daemon.stat("segments") + 1 &&
           now.mappings == before.mappings &&
           // Each of the allocator's arenas keeps up to 4 MiB, and gRPC its tables.
           (kIsSanitised || now.resident < before.resident + (40 << 20));
  });
  fmt::print("before: {}\nafter:  {}\n", before.text(), Footprint(daemon, root).text());
  daemon.connect().evict();
  require(is_back && daemon.stat("cached_bytes") == 0, "the daemon returns to where it began");
  for (const char* kind :
       {"segments", "indexes", "requests", "read_ahead", "buffers", "decoders"}) {
    require(eventually([&] { return daemon.stat(fmt::format("ledger_{}_bytes", kind)) == 0; }),
            fmt::format("the ledger has nothing left for {}", kind));
  }
  require(daemon.stop() == 0, "the daemon stops cleanly");
}

}  // namespace
}  // namespace tensord::test

int main(int argc, char** argv) {
  try {
    tensord::test::soak(std::chrono::seconds(argc > 1 ? std::stoi(argv[1]) : 600),
                        argc > 2 ? std::stoi(argv[2]) : 1);
  } catch (const std::exception& error) {
    fmt::print(stderr, "soak: {}\n", error.what());
    return 1;
  }
  return 0;
}
