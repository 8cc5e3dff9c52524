// Thousands of single gets, most of which need no daemon.
#include <algorithm>
#include <future>
#include <random>
#include <thread>

#include "tests/daemon/served.h"

namespace tensord::test {
namespace {

constexpr int kCount = 6000;

/// A worker that has got the first half one at a time, from a segment that has them all.
struct HalfLoaded {
  HalfLoaded() {
    checkpoint.warm(kAsF32);
    for (int i = 0; i < kCount / 2; ++i) kept.push_back(get(i));
  }

  Tensor get(int number, const GetOptions& options = {.dtype = DType::f32}) const {
    return checkpoint.get("t" + std::to_string(number), options);
  }

  const Served served{vectors(kCount, 16)};
  const Checkpoint checkpoint = served.open();
  std::vector<Tensor> kept;
};

}  // namespace

TEST_CASE("single gets in any order take few round trips") {
  const Served served(vectors(20'000, 16));
  const Checkpoint checkpoint = served.open();
  std::vector<std::string> names = checkpoint.names();
  GetOptions options;
  SUBCASE("in order, as stored") {}
  SUBCASE("in order, read-only") { options = {.dtype = DType::f32, .read_only = true}; }
  SUBCASE("shuffled") {
    options.dtype = DType::f32;
    std::shuffle(names.begin(), names.end(), std::mt19937(5));
  }
  std::vector<Tensor> kept;
  kept.reserve(names.size());
  for (const std::string& name : names) kept.push_back(checkpoint.get(name, options));
  CHECK(are_samples(kept));
  CHECK(std::ranges::equal(kept, names, {}, &Tensor::name));
  CHECK(std::ranges::count(kept, options.dtype.value_or(DType::bf16), &Tensor::dtype) == 20'000);
  CHECK(std::ranges::count(kept, options.read_only, &Tensor::read_only) == 20'000);
  CHECK(served.daemon.stat("calls_total") < 5000);
}

TEST_CASE_FIXTURE(HalfLoaded, "a listed tensor that was written to is never handed out again") {
  for (const int number : {0, kCount / 2 - 1, kCount - 1}) {
    if (number < std::ssize(kept)) kept[number].mutable_span<float>()[0] = 7;
    Tensor again = get(number);
    CHECK(is_sample(again));
    again.mutable_span<float>()[0] = 7;
    CHECK(is_sample(get(number)));
  }
}

TEST_CASE_FIXTURE(HalfLoaded, "a listed tensor answers only the request that it was listed for") {
  CHECK(get(kCount - 1, {}).dtype() == DType::bf16);
  CHECK(get(kCount - 2, {.dtype = DType::f16}).dtype() == DType::f16);
  CHECK(get(kCount - 3, {.dtype = DType::f32, .slice = {Range{0, 4}}}).shape() == Shape{4});
  CHECK(get(kCount - 4, {.dtype = DType::f32, .shard = Shard{0, 0, 2}}).shape() == Shape{8});
  CHECK_FAILS(get(kCount - 5, {.dtype = DType::f32, .version = "other"}), changed, "is gone");
}

TEST_CASE_FIXTURE(HalfLoaded, "a listing holds nothing, and outlives its segment harmlessly") {
  kept.clear();
  CHECK(eventually([&] { return served.daemon.connect().evict() > 0; }));
  CHECK(served.daemon.stat("cached_bytes") == 0);
  CHECK(is_sample(get(0)));
  CHECK(is_sample(get(kCount - 1)));
}

TEST_CASE_FIXTURE(HalfLoaded, "a change to the file soon fails listed tensors too") {
  write_sample(served.path, served.tensors, 2);
  std::this_thread::sleep_for(std::chrono::milliseconds(25));
  CHECK_FAILS(get(kCount - 1), changed, "changed, reopen");
  CHECK_FAILS(get(kCount - 2), changed, "changed, reopen");
}

TEST_CASE_FIXTURE(HalfLoaded, "threads and a forked child get listed tensors") {
  const auto get_rest = [&] {
    std::vector<Tensor> rest;
    for (int i = kCount / 2; i < kCount; ++i) {
      Tensor& tensor = rest.emplace_back(get(i));
      if (!is_sample(tensor)) return false;
      tensor.mutable_span<float>()[0] = 7;
    }
    return true;
  };
  CHECK(Process([&] { require(get_rest(), "the child's are right"); }).wait() == 0);
  auto other = std::async(std::launch::async, get_rest);
  CHECK(get_rest());
  CHECK(other.get());
}

}  // namespace tensord::test
