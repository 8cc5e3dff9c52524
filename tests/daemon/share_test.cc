// Client::share, by which a worker's own bytes go into shared memory.
#include <unistd.h>

#include <algorithm>
#include <future>
#include <random>

#include "store/base/digest.h"
#include "store/os/holds.h"
#include "tests/daemon/raw_client.h"
#include "tests/daemon/served.h"

namespace tensord::test {
namespace {

Tensor own(std::uint32_t seed, std::int64_t size = kMiB) {
  Tensor tensor = Tensor::zeros("own", DType::u32, {size / 4});
  std::ranges::generate(tensor.mutable_span<std::uint32_t>(), std::mt19937(seed));
  return tensor;
}

bool are_shared_copies(const std::vector<Tensor>& shared, const std::vector<Tensor>& tensors) {
  return std::ranges::equal(shared, tensors, [](const Tensor& one, const Tensor& other) {
    return one.shape() == other.shape() && one.dtype() == other.dtype() &&
           bytes_of(one) == bytes_of(other) && shared_bytes(one.bytes()) == one.bytes().size();
  });
}

}  // namespace

TEST_CASE("equal bytes are stored once, whoever brings them and whenever") {
  const Served served;
  const std::vector<Tensor> tensors{own(1), own(2, 0), own(3, 12), own(1), own(4, 70 * kMiB)};
  const auto work = [&] { return served.daemon.connect().share(tensors); };
  std::array<std::future<std::vector<Tensor>>, 3> workers;
  for (auto& worker : workers) worker = std::async(std::launch::async, work);
  for (auto& worker : workers) CHECK(are_shared_copies(worker.get(), tensors));
  CHECK(are_shared_copies(work(), tensors));
  CHECK(served.daemon.stat("decoded_bytes_total") == 71 * kMiB + 12);
  CHECK(shared_bytes(tensors[0].bytes()) == 0);

  CHECK(served.daemon.connect().evict() >= 71 * kMiB);
  CHECK(are_shared_copies(work(), tensors));
  CHECK(are_shared_copies(Client::connect("embedded:").share(tensors), tensors));
}

TEST_CASE("bytes that a checkpoint's result has are not stored again") {
  const Served served(vectors(3, kMiB));
  const std::vector<Tensor> elsewhere = Client::connect("embedded:").open(served.path).load(kAsF32);
  const std::uint64_t size = served.open().warm(kAsF32);
  CHECK(are_samples(served.daemon.connect().share(elsewhere)));
  CHECK(served.daemon.stat("decoded_bytes_total") == size);
}

TEST_CASE("tensors with one fingerprint keep their own bytes") {
  const Served served;
  const Client client = served.daemon.connect();
  std::vector<Tensor> alike{own(1), own(1), own(1)};
  alike[1].mutable_bytes()[1000] ^= std::byte{1};
  alike[2].mutable_bytes()[kMiB - 1000] ^= std::byte{1};
  REQUIRE(fingerprint(alike[0].bytes()) == fingerprint(alike[1].bytes()));
  REQUIRE(fingerprint(alike[0].bytes()) == fingerprint(alike[2].bytes()));
  CHECK(are_shared_copies(client.share({alike.data(), 1}), {alike[0]}));
  for (int round = 0; round < 2; ++round) CHECK(are_shared_copies(client.share(alike), alike));
  CHECK(served.daemon.stat("decoded_bytes_total") == 3 * kMiB);
}

TEST_CASE("a write to a shared tensor is private, and is counted by the page") {
  const Served served;
  const std::vector<Tensor> twins{own(1, 4 * kMiB), own(1, 4 * kMiB)};
  std::vector<Tensor> shared = served.daemon.connect().share(twins);
  shared[0].mutable_bytes()[5] ^= std::byte{1};
  CHECK(shared_bytes(shared[0].bytes()) == 4 * kMiB - getpagesize());
  CHECK(are_shared_copies({shared[1]}, {twins[1]}));
  CHECK(are_shared_copies(served.daemon.connect().share(twins), twins));
}

TEST_CASE("shared bytes count against the budget, and need the local socket") {
  const Served served(vectors(1, 8), {"--cache-size", "3MiB"}, {.grpc = true});
  const Client client = served.daemon.connect();
  const std::vector<Tensor> held = client.share(std::vector{own(1, 2 * kMiB)});
  CHECK_FAILS(client.share(std::vector{own(2, 2 * kMiB)}), out_of_memory, "the budget is");
  if (kHasGrpc)
    CHECK_FAILS(Client::connect(served.daemon.remote()).share(held), unsupported, "local socket");
}

TEST_CASE("bytes that the worker could still change, or that it has not written, are refused") {
  const Served served;
  Frame call{Frame::Kind::call, std::uint8_t(Method::share), "\x0a\x02\x80\x40"};  // 8,192 bytes.
  const Fd& file = call.descriptors.emplace_back(make_memory_file("test", 8192));
  const std::vector<std::byte> half(4096, std::byte{1});
  write_all(file.get(), half, "cannot write");
  SUBCASE("not sealed") { write_all(file.get(), half, "cannot write"); }
  SUBCASE("a hole") { seal(file); }
  SUBCASE("too short") {
    REQUIRE(ftruncate(file.get(), 4096) == 0);
    seal(file);
  }
  RawClient raw(served.daemon.socket());
  raw.send(call);
  CHECK_SAYS(raw.receive().message, "sealed memfd");
  CHECK(served.daemon.stat("cached_bytes") == 0);
}

TEST_CASE("another user is lent a segment only if it has all that is in it" *
          doctest::skip(geteuid() != 0)) {
  const Served served(vectors(1, 8), {"--group", "54320"});
  const std::vector<Tensor> tensors{own(1), own(2)};
  const std::vector<Tensor> held = served.daemon.connect().share(tensors);
  const auto share_as = [&](uid_t user, const std::vector<Tensor>& some) {
    return Process([&] {
             become(user, 54'320);
             require(are_shared_copies(served.daemon.connect().share(some), some), "it is shared");
           })
        .wait();
  };
  CHECK(share_as(54'321, tensors) == 0);
  CHECK(served.daemon.stat("decoded_bytes_total") == 2 * kMiB);
  CHECK(share_as(54'322, {tensors[0]}) == 0);
  CHECK(served.daemon.stat("decoded_bytes_total") == 3 * kMiB);
}

}  // namespace tensord::test
