// The C++ side of the benchmark: tensord-bench JOB ARGUMENT...
//
// It prints "ready" and waits for a line, does its job, prints the seconds that it took, and keeps
// what it got. For each further line it prints the digest of that. It ends with its input.
#include <fmt/core.h>

#include <algorithm>
#include <iostream>
#include <random>

#include "store/os/mapping.h"
#include "store/tensor/convert.h"
#include "tests/bench/measure.h"
#include "tests/bench/probes.h"
#include "tests/support/daemon.h"

namespace tensord::test {
namespace {

std::optional<DType> dtype_named(const std::string& name) {
  return name == "stored" ? std::nullopt : std::optional(parse_dtype(name));
}

/// ENDPOINT CHECKPOINT
Checkpoint open_checkpoint(const Words& words) {
  return Client::connect(words.at(1)).open(words.at(2));
}

std::vector<Tensor> get_each(const Checkpoint& checkpoint, const Words& names,
                             std::optional<DType> dtype) {
  std::vector<Tensor> tensors;
  for (const std::string& name : names) tensors.push_back(checkpoint.get(name, {.dtype = dtype}));
  return tensors;
}

/// ENDPOINT CHECKPOINT DTYPE MODE, where MODE is batch, single, shuffled, rows or columns.
std::vector<Tensor> load(const Words& words) {
  const Checkpoint checkpoint = open_checkpoint(words);
  Filter filter{.dtype = dtype_named(words.at(3))};
  const std::string& mode = words.at(4);
  if (mode == "rows" || mode == "columns") filter.shards = {{"*", {mode == "rows" ? 0 : -1, 0, 2}}};
  if (mode != "single" && mode != "shuffled") return checkpoint.load(filter);
  Words names = checkpoint.names();
  if (mode == "shuffled") std::shuffle(names.begin(), names.end(), std::mt19937(1));
  return get_each(checkpoint, names, filter.dtype);
}

/// ENDPOINT CHECKPOINT DTYPE: one tensor at a time, in the order of their names.
std::vector<Tensor> load_sorted(const Words& words) {
  const Checkpoint checkpoint = open_checkpoint(words);
  Words names = checkpoint.names();
  std::ranges::sort(names);
  return get_each(checkpoint, names, dtype_named(words.at(3)));
}

/// ENDPOINT CHECKPOINT DTYPE RANK RANKS GLOB=DIM...
std::vector<Tensor> load_rank(const Words& words) {
  Filter filter{.dtype = dtype_named(words.at(3))};
  const std::int64_t rank = std::stoll(words.at(4));
  const std::int64_t ranks = std::stoll(words.at(5));
  for (const std::string& rule : std::span(words).subspan(6)) {
    const std::size_t sign = rule.find('=');
    filter.shards.push_back(
        {rule.substr(0, sign), {std::stoll(rule.substr(sign + 1)), rank, ranks}});
  }
  return open_checkpoint(words).load(filter);
}

/// ENDPOINT CHECKPOINT NAME. Each tensor is read and let go before the next get.
double warm_get(const Words& words) {
  constexpr int kGets = 5000;
  const Checkpoint checkpoint = open_checkpoint(words);
  checkpoint.get(words.at(3));
  const Stopwatch watch;
  for (int i = 0; i < kGets; ++i) touch(checkpoint.get(words[3]).bytes());
  return watch.seconds() / kGets;
}

/// DTYPE ELEMENTS REPEATS: one decode to f32, on one thread, between buffers already in memory.
/// For the DTYPE "copy", a memcpy that moves as many bytes as decoding bf16 does.
double kernel(const Words& words) {
  const bool is_copy = words.at(1) == "copy";
  const DType dtype = is_copy ? DType::f32 : parse_dtype(words[1]);
  const std::int64_t count = std::stoll(words.at(2)) / 4 * (is_copy ? 3 : 4);
  const int repeats = std::stoi(words.at(3));
  const auto in = allocate_private(byte_size(dtype, count));
  const auto out = allocate_private(byte_size(DType::f32, count));
  std::memset(in.get(), 0x31, byte_size(dtype, count));
  convert(dtype, in.get(), DType::f32, out.get(), count);
  const Stopwatch watch;
  for (int i = 0; i < repeats; ++i) convert(dtype, in.get(), DType::f32, out.get(), count);
  return watch.seconds() / repeats;
}

/// KIND PATH
void write_checkpoint(const Words& words) {
  const std::string& kind = words.at(1);
  const std::string& path = words.at(2);
  std::vector<Spec> tensors = vectors(kind == "small" ? 100'000 : kind == "tiny" ? 300 : 2, 0);
  for (Spec& tensor : tensors) tensor.shape = kind == "tiny" ? Shape{2, 32} : Shape{32, 64};
  if (kind == "sparse") {
    tensors[0].shape = {1 << 20, 1 << 19};
    write_sparse(path, tensors);
    return;
  }
  if (kind == "llama") tensors = llama(10, 2048, 32'000);
  if (kind == "tenfold") tensors = llama(300, 576, 256'000);
  if (kind == "large") tensors = llama(125, 2048, 32'000);
  write_sample(path, tensors);
}

double run_job(const Words& words, std::vector<Tensor>& kept) {
  const std::string& job = words.at(0);
  if (job == "get") return warm_get(words);
  if (job == "kernel") return kernel(words);
  if (job == "copy") return copy_to_huge_pages(words.at(1), parse_dtype(words.at(2)));
  if (job == "map") return map_and_read(words.at(1));
  if (job == "read-direct") return read_direct(words.at(1));
  if (job == "read-to-huge-pages")
    return read_to_huge_pages(words.at(1), std::stoi(words.at(2)), std::stoull(words.at(3)));
  if (job == "read") return read_sequential(words.at(1));
  if (job == "tcp") return send_over_tcp(words.at(1));
  if (job == "round-trip") return unix_round_trip();
  const Stopwatch watch;
  if (job == "write") {
    write_checkpoint(words);
  } else if (job == "load") {
    touch(kept = load(words));
  } else if (job == "load-sorted") {
    touch(kept = load_sorted(words));
  } else if (job == "load-rank") {
    touch(kept = load_rank(words));
  } else {
    const Checkpoint checkpoint = open_checkpoint(words);
    if (job == "get-once") touch(kept = {checkpoint.get(words.at(3))});
    require(job == "get-once" || (job == "list" && !checkpoint.names().empty()),
            "the job is known");
    return watch.seconds();
  }
  return watch.seconds();
}

}  // namespace
}  // namespace tensord::test

int main(int argc, char** argv) {
  using namespace tensord;
  try {
    std::string line;
    std::vector<Tensor> kept;
    std::cout << std::unitbuf << "ready\n";
    std::getline(std::cin, line);
    std::cout << test::run_job({argv + 1, argv + argc}, kept) << '\n';
    while (std::getline(std::cin, line)) std::cout << test::digest(kept) << '\n';
  } catch (const std::exception& error) {
    fmt::print(stderr, "tensord-bench: {}\n", error.what());
    return 1;
  }
  return 0;
}
