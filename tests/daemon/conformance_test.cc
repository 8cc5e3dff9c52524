// One suite that every transport passes.
#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <random>
#include <thread>

#include "store/base/wait.h"
#include "tests/daemon/served.h"
#include "tests/support/naive.h"

namespace tensord::test {
namespace {

namespace fs = std::filesystem;

// The odd sizes leave most of them misaligned in the file.
const std::vector<Spec> kTensors{
    {"odd", DType::u8, {3}},
    {"layer.0.weight", DType::bf16, {12, 70}},
    {"layer.1.weight", DType::bf16, {12, 70}},
    {"cube", DType::f32, {5, 6, 40}},
    {"steps", DType::i64, {4}},
    {"scalar", DType::f64, {}},
    {"empty", DType::f16, {0, 3}},
    {"packed", DType::f4, {2, 6}},
    {"层 \\u001b[0m", DType::f8_e4m3, {7}},
    {"large", DType::bf16, {1500, 1031}},
};

struct Transport {
  Transport() {
    DOCTEST_SUBCASE("unix") { endpoint = served.daemon.local(); }
    DOCTEST_SUBCASE("grpc") { endpoint = served.daemon.remote(); }
    DOCTEST_SUBCASE("embedded") { endpoint = "embedded:"; }
  }

  Checkpoint open(const std::string& name = "model", const OpenOptions& options = {}) const {
    return Client::connect(endpoint).open(served.root / name, options);
  }

  Served served{kTensors, {}, {.grpc = true}};
  std::string endpoint;
};

}  // namespace

TEST_CASE_FIXTURE(Transport, "a checkpoint lists its tensors and metadata") {
  const Checkpoint checkpoint = open();
  CHECK(checkpoint.format() == "safetensors");
  CHECK(checkpoint.metadata().at("format") == "pt");
  CHECK(checkpoint.names().size() == kTensors.size());
  CHECK(checkpoint.info("cube").shape == Shape{5, 6, 40});
  CHECK(checkpoint.info("steps").dtype == DType::i64);
  CHECK(checkpoint.contains("层 \x1b[0m"));
  CHECK(!checkpoint.contains("layer"));
  CHECK(checkpoint.skipped().empty());
  CHECK(checkpoint.files().at(0).size == fs::file_size(served.path));
}

TEST_CASE_FIXTURE(Transport, "every tensor comes as stored, and aligned, singly and in a batch") {
  const Checkpoint checkpoint = open();
  const std::vector<Tensor> all = checkpoint.load();
  REQUIRE(all.size() == kTensors.size());
  for (std::size_t i = 0; i < all.size(); ++i) {
    for (const Tensor& tensor : {all[i], checkpoint.get(all[i].name())}) {
      CHECK(tensor.dtype() == kTensors[i].dtype);
      CHECK(tensor.shape() == kTensors[i].shape);
      CHECK((bytes_of(tensor) == sample_bytes(kTensors[i])));
      CHECK(reinterpret_cast<std::uintptr_t>(tensor.bytes().data()) % 64 == 0);
    }
  }
}

TEST_CASE_FIXTURE(Transport, "a get casts any real dtype, and a load leaves integers alone") {
  const Checkpoint checkpoint = open();
  CHECK(is_sample(checkpoint.get("large", {.dtype = DType::f32})));
  const auto first = static_cast<unsigned char>(sample_bytes(kTensors[0])[0]);
  CHECK(checkpoint.get("odd", {.dtype = DType::f32}).span<float>()[0] == first);
  for (const Tensor& tensor : checkpoint.load({.dtype = DType::bf16})) {
    const bool is_integer = tensor.name() == "odd" || tensor.name() == "steps";
    CHECK((tensor.dtype() == DType::bf16) != is_integer);
  }
  CHECK_FAILS(checkpoint.get("cube", {.dtype = DType::i32}), invalid_argument, "f32, f16, bf16");
  CHECK_FAILS(checkpoint.get("cube").span<double>(), invalid_argument, "is f32, not f64");
}

TEST_CASE_FIXTURE(Transport, "random slices equal a naive model") {
  const Checkpoint checkpoint = open();
  std::mt19937 random(7);
  for (int round = 0; round < 150; ++round) {
    const Spec& spec = kTensors[round < 6 ? 9 : 1 + round % 6];
    const Slice slice = random_slice(random, spec.shape);
    const std::optional<DType> dtype = random() % 2 ? std::optional(DType::f32) : std::nullopt;
    INFO(spec.name, "[", to_string(slice), "]");
    const Tensor whole = checkpoint.get(spec.name, {.dtype = dtype});
    if (round % 3 == 0) Client::connect(served.daemon.local()).evict();
    const Tensor part = checkpoint.get(spec.name, {.dtype = dtype, .slice = slice});
    const Picked picked = pick(spec.shape, slice);
    CHECK(part.shape() == picked.shape);
    CHECK((bytes_of(part) == picked.take(bytes_of(whole), byte_size(whole.dtype(), 1))));
  }
}

TEST_CASE_FIXTURE(Transport,
                  "a derived tensor is made of stored ones, with a shard of the outcome") {
  const Checkpoint checkpoint = open();
  const Derived both = Derived::stack({Derived("layer.0.weight"), Derived("layer.1.weight")});
  CHECK((bytes_of(checkpoint.get(both)) == sample_bytes(kTensors[1]) + sample_bytes(kTensors[2])));

  const Tensor large = checkpoint.get("large", {.dtype = DType::f32});
  const Derived wide = Derived::concat({Derived("large"), Derived("large").slice({Range{0, 500}})});
  const std::vector<Request> requests{{"mine", DType::f32, {}, Shard{1, 1, 2}, wide.transpose()}};
  const Tensor part = checkpoint.get_many(requests).at(0);
  CHECK(part.name() == "mine");
  REQUIRE(part.shape() == Shape{1031, 1000});
  std::vector<float> wanted;
  for (std::size_t column = 0; column < 1031; ++column) {
    for (std::size_t row = 1000; row < 2000; ++row) {
      wanted.push_back(large.span<float>()[row % 1500 * 1031 + column]);
    }
  }
  CHECK(std::ranges::equal(part.span<float>(), wanted));
  CHECK_FAILS(checkpoint.get(both.reshape({7})), invalid_argument, "[2, 12, 70] cannot become [7]");
}

TEST_CASE_FIXTURE(Transport, "a batch takes globs and shard rules") {
  const std::vector<Tensor> tensors =
      open().load({.include = {"layer.*", "cube"},
                   .exclude = {"*.1.*"},
                   .shards = {{"layer.*", {1, 2, 3}}, {"*", {0, 0, 2}}}});
  REQUIRE(tensors.size() == 2);
  CHECK(tensors[0].shape() == Shape{12, 22});
  CHECK((bytes_of(tensors[0]) ==
         pick({12, 70}, parse_slice(":,48:")).take(sample_bytes(kTensors[1]), 2)));
  CHECK(tensors[1].shape() == Shape{3, 6, 40});

  const std::vector<Request> twice{{"large"}, {"steps", {}, {-1}}, {"large"}};
  const std::vector<Tensor> many = open().get_many(twice);
  CHECK((is_sample(many[0]) && many[1].shape().empty() && is_sample(many[2])));
}

TEST_CASE_FIXTURE(Transport, "a write is private, and the next get is pristine") {
  const Checkpoint checkpoint = open();
  for (const char* name : {"large", "layer.0.weight"}) {
    Tensor written = checkpoint.get(name);
    const Tensor before = checkpoint.get(name);
    const Tensor rows = checkpoint.get(name, {.slice = {Range{0, 8}}});
    std::ranges::fill(written.mutable_bytes(), std::byte{1});
    CHECK(!is_sample(written));
    CHECK((is_sample(before) && is_sample(rows) && is_sample(checkpoint.get(name))));
    CHECK(are_samples(checkpoint.load({.include = {"l*"}})));
  }
  Tensor fixed = checkpoint.get("large", {.read_only = true});
  CHECK(is_sample(fixed));
  CHECK_FAILS(fixed.mutable_bytes(), invalid_argument, "read-only");
}

TEST_CASE_FIXTURE(Transport, "a tensor outlives its client, its file and the daemon") {
  const Tensor tensor = open().get("large", {.dtype = DType::f32});
  fs::resize_file(served.path, 0);
  served.daemon.stop(SIGKILL);
  CHECK(is_sample(tensor));
}

TEST_CASE_FIXTURE(Transport, "errors name their cause, and leave the client working") {
  const Checkpoint checkpoint = open();
  CHECK_FAILS(checkpoint.get("layer.1.wieght"), tensor_not_found, "names: \"layer.1.weight\"");
  CHECK_FAILS(checkpoint.info("Cube"), tensor_not_found, "names: \"cube\"");
  CHECK_FAILS(checkpoint.get("cube", {.slice = {5}}), out_of_range, "[5, 6, 40]");
  CHECK_FAILS(checkpoint.get("cube", {.slice = {Range{0, 1, -1}}}), invalid_argument, "positive");
  CHECK_FAILS(checkpoint.get("packed", {.slice = parse_slice(":,1:")}), invalid_argument, "blocks");
  CHECK_FAILS(checkpoint.get("\xff"), invalid_argument, "not UTF-8");
  CHECK_FAILS(open("absent"), checkpoint_not_found, "absent");
  write_file(served.root / "empty", "");
  CHECK_FAILS(open("empty"), bad_checkpoint, "is empty");
  CHECK(is_sample(checkpoint.get("large")));
}

TEST_CASE_FIXTURE(Transport, "a deadline or a stop token ends a call") {
  const Checkpoint checkpoint = open();
  const CallOptions late{.deadline = std::chrono::steady_clock::now()};
  CHECK_FAILS(checkpoint.get("large", {.call = late}), deadline_exceeded, "deadline");
  std::stop_source source;
  source.request_stop();
  CHECK_FAILS(checkpoint.load({}, {.call = {.stop = source.get_token()}}), cancelled, "cancelled");

  // The call is under way, since `interrupt` runs when its first bytes arrive.
  const auto stream_until = [&](const CallOptions& call, const std::function<void()>& interrupt) {
    std::uint64_t received = 0;
    const AtExit check([&] { CHECK((received > 0 && received < kTensors.back().bytes())); });
    const auto take = [&](std::size_t, std::span<const std::byte> bytes) {
      received += bytes.size();
      interrupt();
    };
    checkpoint.stream({.include = {"large"}}, {[](const auto&) {}, take}, call);
  };
  source = {};
  CHECK_FAILS(stream_until({.stop = source.get_token()}, [&] { source.request_stop(); }), cancelled,
              "cancelled");
  const auto soon = std::chrono::steady_clock::now() + std::chrono::seconds(1);
  CHECK_FAILS(stream_until({.deadline = soon}, [&] { std::this_thread::sleep_until(soon); }),
              deadline_exceeded, "deadline");

  if (endpoint != "embedded:") {  // The call is waiting for a daemon that does not answer.
    kill(served.daemon.pid(), SIGSTOP);
    const AtExit resume([&] { kill(served.daemon.pid(), SIGCONT); });
    REQUIRE(waitpid(served.daemon.pid(), nullptr, WUNTRACED) > 0);
    const CallOptions brief{.deadline = std::chrono::steady_clock::now() + 5 * kPollInterval};
    CHECK_FAILS(checkpoint.get("large", {.call = brief}), deadline_exceeded, "deadline");
  }

  const StreamSink throwing{[](const auto&) {},
                            [](std::size_t, auto) { throw std::domain_error("mine"); }};
  CHECK_THROWS_AS(checkpoint.stream({}, throwing), std::domain_error);
  CHECK(is_sample(checkpoint.get("large")));
}

TEST_CASE_FIXTURE(Transport, "a stream delivers what a load does") {
  std::vector<std::string> received;
  open().stream({}, {[&](const auto& tensors) { received.resize(tensors.size()); },
                     [&](std::size_t tensor, std::span<const std::byte> bytes) {
                       received[tensor].append(reinterpret_cast<const char*>(bytes.data()),
                                               bytes.size());
                     }});
  REQUIRE(received.size() == kTensors.size());
  for (std::size_t i = 0; i < received.size(); ++i)
    CHECK((received[i] == sample_bytes(kTensors[i])));
  CHECK(served.daemon.stat("cached_bytes") == 0);
}

TEST_CASE_FIXTURE(Transport, "threads share one checkpoint") {
  const Checkpoint checkpoint = open();
  std::atomic<int> right = 0;
  std::vector<std::jthread> threads(6);
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      for (int i = 0; i < 10; ++i) {
        const auto& name = checkpoint.names()[i % 2 ? 1 : 9];
        right += is_sample(checkpoint.get(name, {.dtype = i % 3 ? DType::f32 : DType::bf16}));
      }
    });
  }
  threads.clear();
  CHECK(right == 60);
}

TEST_CASE_FIXTURE(Transport, "an open checkpoint is one version") {
  const Client client = Client::connect(endpoint);
  const Checkpoint first = client.open(served.path);
  replace_sample(served.path, kTensors, 2);
  const Checkpoint second = client.open(served.path);
  CHECK(first.version() != second.version());
  std::this_thread::sleep_for(std::chrono::milliseconds(700));  // The daemon sweeps meanwhile.
  CHECK(is_sample(first.get("large"), 1));
  CHECK(is_sample(client.open(served.path, {first.version()}).get("layer.0.weight"), 1));
  CHECK(is_sample(second.get("large", {.version = first.version()}), 1));
  CHECK(is_sample(second.get("large"), 2));

  write_sample(served.path, kTensors, 3);
  CHECK_FAILS(second.get("large"), changed, "changed, reopen");
  CHECK(is_sample(client.open(served.path).get("large"), 3));
  CHECK_FAILS(client.open(served.path, {"0-0"}), changed, "changed, reopen");
}

TEST_CASE_FIXTURE(Transport, "a folder, a shard index and a Hugging Face snapshot all open") {
  const fs::path repository = served.root / "hub/models--org--name";
  const fs::path snapshot = repository / "snapshots/abc";
  write_sample(repository / "blobs/1", {kTensors[1]});
  write_sample(repository / "blobs/2", {kTensors[2]});
  write_file(
      repository / "blobs/3",
      "\xef\xbb\xbf{\r\n\"weight_map\": {\"layer.0.weight\": \"a-00001-of-00002.safetensors\",\r\n"
      "\"layer.1.weight\": \"a-00002-of-00002.safetensors\"}}\r\n");
  write_file(snapshot / "config.json", "{}");
  fs::create_symlink("../../blobs/1", snapshot / "a-00001-of-00002.safetensors");
  fs::create_symlink("../../blobs/2", snapshot / "a-00002-of-00002.safetensors");
  fs::create_symlink("../../blobs/3", snapshot / "a.safetensors.index.json");
  const Checkpoint folder = open(snapshot);
  CHECK(folder.files().size() == 3);
  CHECK(folder.load().size() == 2);
  CHECK(are_samples(folder.load(kAsF32)));
  CHECK(open(snapshot / "a.safetensors.index.json").version() == folder.version());
  fs::remove(snapshot / "a-00002-of-00002.safetensors");
  CHECK_FAILS(open(snapshot), bad_checkpoint, "a-00002-of-00002.safetensors\" is missing");
}

TEST_CASE_FIXTURE(Transport, "a batch names the entries that it matches but leaves out") {
  write_file(served.root / "odd",
             safetensors_bytes(R"({"w":{"dtype":"U8","shape":[1],"data_offsets":[0,1]},)"
                               R"("new":{"dtype":"F3","shape":[1],"data_offsets":[1,2]}})",
                               "ab"));
  const Checkpoint checkpoint = open("odd");
  Words heard;
  const auto hear = [&](const std::vector<Skipped>& skipped) {
    for (const Skipped& entry : skipped) heard.push_back(entry.name + ": " + entry.reason);
  };
  CHECK(checkpoint.load({.include = {"w"}}, {.on_skipped = hear}).size() == 1);
  CHECK(heard.empty());
  CHECK(checkpoint.load({}, {.on_skipped = hear}).size() == 1);
  checkpoint.stream({}, {[](const auto&) {}, [](std::size_t, auto) {}, hear});
  CHECK(heard == Words(2, "new: unknown dtype \"F3\""));
}

TEST_CASE_FIXTURE(Transport, "a variant chooses among a folder's weights") {
  write_sample(served.root / "m/model.safetensors", {kTensors[1]}, 1);
  write_sample(served.root / "m/model.fp16.safetensors", {kTensors[1]}, 2);
  const Checkpoint plain = open("m");
  const Checkpoint half = open("m", {.variant = "fp16"});
  CHECK(are_samples(plain.load(), 1));
  CHECK(are_samples(half.load(), 2));
  CHECK_FAILS(open("m", {.version = plain.version(), .variant = "fp16"}), changed, "is gone");
  CHECK_SAYS(served.daemon.ctl({"ls", "m", "--variant", "fp16"}).out, half.version());
}

TEST_CASE_FIXTURE(Transport, "a path need not be UTF-8") {
  write_sample(served.root / "caf\xe9/m\xfc.safetensors", {kTensors[1]});
  const Checkpoint checkpoint = open("caf\xe9");
  CHECK(open("caf\xe9/m\xfc.safetensors").version() == checkpoint.version());
  fs::remove_all(served.root / "caf\xe9");
  CHECK(are_samples(checkpoint.load()));
}

// It takes 10 GB of memory, so only "./dev test --large" runs it.
TEST_CASE_FIXTURE(Transport, "a tensor of 5 GB arrives whole" * doctest::test_suite("large") *
                                 doctest::skip()) {
  constexpr std::int64_t kWords = 625'000'000;
  const std::string path = served.root / "huge";
  const std::uint64_t start = write_sparse(path, {{"huge", DType::i64, {kWords}}});
  constexpr std::int64_t kStride = 99'991;
  {
    const Fd file(::open(path.c_str(), O_WRONLY | O_CLOEXEC));
    for (std::int64_t i = kWords - 1; i >= 0; i -= kStride) {
      require(pwrite(file.get(), &i, sizeof(i), start + i * sizeof(i)) == sizeof(i),
              "it is written");
    }
  }
  const Tensor tensor = open("huge").get("huge");
  const std::span<const std::int64_t> words = tensor.span<std::int64_t>();
  REQUIRE(std::ssize(words) == kWords);
  std::int64_t wrong = 0;
  const std::string zeros((kStride - 1) * sizeof(std::int64_t), '\0');
  for (std::int64_t i = kWords - 1; i >= 0; i -= kStride) {
    const std::int64_t gap = std::min(i, kStride - 1);
    wrong += words[i] != i || std::memcmp(&words[i - gap], zeros.data(), gap * sizeof(i)) != 0;
  }
  CHECK(wrong == 0);
  CHECK(memory_of(served.daemon.pid(), "RssAnon") < 100 * kMiB);
}

}  // namespace tensord::test
