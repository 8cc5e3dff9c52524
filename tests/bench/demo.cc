// Usage: tensord-demo [CHECKPOINT]
//
// Starts a daemon, has four worker processes load the checkpoint as f32, and shows the cost.
#include <fmt/core.h>

#include <algorithm>

#include "store/base/text.h"
#include "tests/bench/measure.h"
#include "tests/support/daemon.h"

namespace tensord::test {
namespace {

constexpr int kWorkers = 4;

/// Passes the load's microseconds, its bytes and its digest, and then keeps the tensors.
void work(const std::string& endpoint, const std::string& checkpoint, const Baton& baton) {
  const Stopwatch watch;
  const std::vector<Tensor> tensors =
      Client::connect(endpoint).open(checkpoint).load({.dtype = DType::f32});
  touch(tensors);
  baton.pass(static_cast<std::uint64_t>(watch.seconds() * 1e6));
  std::uint64_t bytes = 0;
  for (const Tensor& tensor : tensors) bytes += tensor.bytes().size();
  baton.pass(bytes);
  baton.pass(digest(tensors));
  baton.take();
}

void demo(std::string path) {
  const TempDir scratch;
  if (path.empty()) {
    path = scratch / "sample.safetensors";
    fmt::print("No checkpoint was named, so this writes a Llama-shaped sample in bf16.\n");
    write_sample(path, llama(8, 1024, 32'000));
  }
  path = std::filesystem::absolute(path);
  const Daemon daemon({path});
  const Checkpoint checkpoint = daemon.connect().open(path);
  std::uint64_t stored = 0;
  for (const SourceFile& file : checkpoint.files()) stored += file.size;
  fmt::print("Serving {}: {} tensors, {} of {}\n\n", printable(path), checkpoint.names().size(),
             human_bytes(stored), checkpoint.format());

  fmt::print("worker   load as f32   private memory   digest of every value\n");
  std::vector<Process> workers;
  std::vector<Baton> batons(kWorkers);
  std::vector<std::uint64_t> digests;
  std::uint64_t bytes = 0;
  std::uint64_t own = 0;
  for (const Baton& baton : batons) {
    Process& worker = workers.emplace_back([&] { work(daemon.local(), path, baton); });
    require(eventually([&] { return baton.is_waiting() || !worker.is_running(); },
                       std::chrono::hours(1)) &&
                worker.is_running(),
            "the worker loads the checkpoint");
    const double milliseconds = static_cast<double>(baton.take()) / 1000;
    bytes = baton.take();
    digests.push_back(baton.take());
    const std::uint64_t anonymous = memory_of(worker.pid(), "RssAnon");
    own += anonymous;
    fmt::print("{:>6}   {:>8.1f} ms   {:>14}   {:016x}\n", workers.size(), milliseconds,
               human_bytes(anonymous), digests.back());
  }
  require(std::ranges::count(digests, digests[0]) == kWorkers, "all workers see the same values");

  const std::uint64_t shared = daemon.stat("cached_bytes");
  fmt::print("\nShared memory:  {}, of which {} is in huge pages\n", human_bytes(shared),
             human_bytes(daemon.stat("huge_page_bytes")));
  fmt::print("In all:         {} for the daemon and {} workers\n",
             human_bytes(shared + own + memory_of(daemon.pid(), "RssAnon")), kWorkers);
  fmt::print("Private copies: {}\n", human_bytes(kWorkers * bytes));
}

}  // namespace
}  // namespace tensord::test

int main(int argc, char** argv) {
  try {
    tensord::test::demo(argc > 1 ? argv[1] : "");
  } catch (const std::exception& error) {
    fmt::print(stderr, "demo: {}\n", error.what());
    return 1;
  }
  return 0;
}
