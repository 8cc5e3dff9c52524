// Files that change.
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tests/daemon/served.h"

namespace tensord::test {

namespace fs = std::filesystem;

TEST_CASE("a file changed in place fails the open checkpoint, and spares the tensors in hand") {
  const Served served(vectors(3, kMiB));
  const Checkpoint checkpoint = served.open();
  const Tensor held = checkpoint.get("t0");
  SUBCASE("truncated") { fs::resize_file(served.path, 4096); }
  SUBCASE("saved over") { write_sample(served.path, served.tensors, 2); }
  SUBCASE("saved over, with the old mtime put back") {
    const auto modified = fs::last_write_time(served.path);
    write_sample(served.path, served.tensors, 2);
    fs::last_write_time(served.path, modified);
  }
  CHECK_FAILS(checkpoint.get("t2"), changed, "changed, reopen");
  CHECK_FAILS(checkpoint.get("t0"), changed, "changed, reopen");
  write_sample(served.path, served.tensors, 3);
  CHECK(are_samples(served.open().load(), 3));
  CHECK_FAILS(checkpoint.get("t2"), changed, "changed, reopen");
  CHECK(is_sample(held));
}

TEST_CASE("a version that loses its name keeps serving, and is freed with its last holder") {
  const Served served(vectors(3, kMiB));
  fs::create_symlink("model", served.root / "link");
  std::optional<Checkpoint> checkpoint = served.open("link");
  std::optional<Tensor> held = checkpoint->get("t0");
  SUBCASE("renamed over") { replace_sample(served.path, served.tensors, 2); }
  SUBCASE("deleted") {
    fs::remove(served.path);
    CHECK_FAILS(served.open("link"), checkpoint_not_found, "link");
    write_sample(served.path, served.tensors, 2);
  }
  SUBCASE("the symlink retargeted") {
    write_sample(served.root / "other", served.tensors, 2);
    fs::remove(served.root / "link");
    fs::create_symlink("other", served.root / "link");
  }
  CHECK(is_sample(served.open("link").get("t1"), 2));
  CHECK(are_samples(checkpoint->load(kAsF32), 1));
  CHECK(served.daemon.stat("checkpoints") == 2);

  checkpoint.reset();
  CHECK(eventually([&] { return served.daemon.stat("checkpoints") == 1; }));
  CHECK(eventually([&] { return served.daemon.stat("cached_bytes") == 4 * kMiB; }));
  CHECK(is_sample(*held));
  held.reset();
  CHECK(eventually([&] { return served.daemon.stat("cached_bytes") == 2 * kMiB; }));
}

TEST_CASE("a new hard link is no change") {
  const Served served;
  const Checkpoint checkpoint = served.open();
  fs::create_hard_link(served.path, served.root / "backup");
  CHECK(is_sample(checkpoint.get("t0")));
  fs::remove(served.root / "backup");
  CHECK(is_sample(checkpoint.get("t1")));
}

TEST_CASE("one shard of several is replaced") {
  const Served served;
  write_file(served.root / "m/model.safetensors.index.json",
             R"({"weight_map": {"t0": "a", "t1": "b"}})");
  write_sample(served.root / "m/a", {served.tensors[0]});
  write_sample(served.root / "m/b", {served.tensors[1]});
  const Checkpoint before = served.open("m");
  replace_sample(served.root / "m/b", {served.tensors[1]}, 2);
  const Checkpoint after = served.open("m");
  CHECK(are_samples(before.load()));
  CHECK((is_sample(after.get("t0"), 1) && is_sample(after.get("t1"), 2)));
  CHECK(mappings_of(served.daemon.pid(), served.root / "m/a") == 1);
  write_sample(served.root / "m/a", {served.tensors[0]}, 3);
  CHECK_FAILS(after.load(), changed, "changed, reopen");
}

TEST_CASE("a derived tensor is checked against every file that it reads") {
  const Served served;
  const std::vector<Spec> tensors = vectors(2, 64);
  write_sample(served.root / "a.safetensors", {tensors[0]});
  write_sample(served.root / "b.safetensors", {tensors[1]});
  write_file(served.root / "model.safetensors.index.json",
             R"({"weight_map":{"t0":"a.safetensors","t1":"b.safetensors"}})");
  const Checkpoint checkpoint = served.open("model.safetensors.index.json");
  const Derived both = Derived::concat({Derived("t0"), Derived("t1")});
  CHECK(bytes_of(checkpoint.get(both)) == sample_bytes(tensors[0]) + sample_bytes(tensors[1]));
  write_sample(served.root / "b.safetensors", {tensors[1]}, 2);
  CHECK_FAILS(checkpoint.get(both), changed, "reopen");
}

TEST_CASE("a half-written file is refused, even at its full size") {
  const Served served;
  const std::string whole = read_file(served.path);
  write_file(served.root / "half", whole.substr(0, whole.size() / 2));
  CHECK_FAILS(served.open("half"), bad_checkpoint, "incomplete");
  Fd writer(::open((served.root / "half").c_str(), O_WRONLY | O_CLOEXEC));
  fs::resize_file(served.root / "half", whole.size());
  CHECK_FAILS(served.open("half"), changed, "open for writing");
  REQUIRE(write(writer.get(), whole.data(), whole.size()) == std::ssize(whole));
  writer = {};
  CHECK(are_samples(served.open("half").load()));
}

TEST_CASE("a FIFO or a device is refused without being opened") {
  const Served served(vectors(1, 8), {"/dev/null"});
  REQUIRE(mkfifo((served.root / "pipe.safetensors").c_str(), 0600) == 0);
  CHECK_FAILS(served.open("pipe.safetensors"), bad_checkpoint, "FIFO");
  CHECK_FAILS(served.open("/dev/null"), bad_checkpoint, "device");
  CHECK(is_sample(served.open().get("t0")));
}

TEST_CASE("a direct file that is cut short ends its stream with an error, and no wrong byte") {
  const TempDir root;
  const Spec spec{"w", DType::bf16, {24 * kMiB}};
  write_sample(root / "model", {spec});
  make_certificate(root / "tls");
  const Daemon daemon(
      {"--direct", root.path(), "--tls-cert", root / "tls.pem", "--tls-key", root / "tls.key"},
      {.grpc = true});
  ConnectOptions options{daemon.local()};
  SUBCASE("unix") {}
  SUBCASE("TLS") {
    if (kHasGrpc) options = {.endpoint = "grpcs://" + daemon.address(), .tls_ca = root / "tls.pem"};
  }
  const Checkpoint checkpoint = Client::connect(options).open("model");
  std::string received;
  const auto cut = [&](std::size_t /*tensor*/, std::span<const std::byte> bytes) {
    if (received.empty()) {
      std::this_thread::sleep_for(std::chrono::milliseconds(100));  // The daemon runs ahead.
      fs::resize_file(root / "model", 4096);
    }
    received.append(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  };
  CHECK_FAILS(checkpoint.stream({}, {[](const auto&) {}, cut}), changed, "changed, reopen");
  CHECK(sample_bytes(spec).starts_with(received));
}

}  // namespace tensord::test
