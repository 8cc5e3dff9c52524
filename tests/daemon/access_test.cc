// Only files under the roots, and only to allowed callers.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <thread>

#include "store/source/file_source.h"
#include "tests/daemon/raw_client.h"
#include "tests/daemon/served.h"

namespace tensord::test {
namespace {

namespace fs = std::filesystem;

/// What the error says, or "" if there is none.
std::string outcome(const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    return std::string(to_string(error.code())) + ": " + error.what();
  }
  return "";
}

}  // namespace

TEST_CASE("the socket admits its user, and a named group" * doctest::skip(geteuid() != 0)) {
  constexpr gid_t kGroup = 54'000;
  const Served open_to_group(vectors(1, 8), {"--group", std::to_string(kGroup)});
  const Served closed;
  const auto code_for = [](const Served& served, gid_t group, const std::vector<gid_t>& others,
                           const Words& words) {
    Words command{program("tensorctl"), "--endpoint", served.daemon.local()};
    command.insert(command.end(), words.begin(), words.end());
    return run(command, [&] { become(54'321, group, others); });
  };
  const Words get{"get", "model", "t0"};
  CHECK(code_for(open_to_group, kGroup, {}, get).code == 0);
  CHECK(code_for(open_to_group, 1, {2, kGroup}, get).code == 0);
  CHECK_SAYS(code_for(open_to_group, 1, {2}, get).err, "Permission denied");
  CHECK_SAYS(code_for(closed, kGroup, {}, get).err, "Permission denied");
  for (const Words& admin : {Words{"load", "model"}, {"unload", "model"}, {"evict"}, {"clients"}}) {
    CHECK_SAYS(code_for(open_to_group, kGroup, {}, admin).err, "for administrators");
  }
  // The credentials decide, even if the socket's mode is loosened.
  for (const Served* served : {&open_to_group, &closed}) {
    fs::permissions(served->daemon.socket(), fs::perms::all);
    CHECK_SAYS(code_for(*served, 1, {2}, get).err, "uid 54321 is neither");
  }
}

TEST_CASE("--listen needs a way to tell who is calling") {
  const TempDir folder;
  write_file(folder / "token", "secret");
  const auto refusal = [&](Words flags) {
    flags.insert(flags.begin(),
                 {program("tensord"), folder.path(), "--socket", folder / "s", "--listen"});
    const Output output = run(flags);
    CHECK(output.code == 2);
    return output.err;
  };
  CHECK_SAYS(refusal({free_address()}), "--insecure");
  CHECK_SAYS(refusal({free_address(), "--admin-token-file", folder / "token"}), "--insecure");
  CHECK_SAYS(refusal({"0.0.0.0:1", "--token-file", folder / "token"}), "only under TLS");
  CHECK_FAILS(Client::connect({.endpoint = "grpc://0.0.0.0:1", .token_file = folder / "token"}),
              invalid_argument, "only under TLS");
}

TEST_CASE("a token admits a caller, the admin token an administrator, and neither is logged" *
          doctest::skip(!kHasGrpc)) {
  const TempDir keys;
  write_file(keys / "token", "s3cret-reader\n");
  write_file(keys / "notepad", "\xef\xbb\xbfs3cret-reader \r\n");
  write_file(keys / "admin", "s3cret-admin");
  write_file(keys / "wrong", "s3cret-readex");
  write_file(keys / "blank", "\n");
  const Served served(vectors(1, 8),
                      {"--token-file", keys / "token", "--admin-token-file", keys / "admin",
                       "--log-level", "debug"},
                      {.grpc = true});
  const auto with = [&](const char* file) {
    return Client::connect({.endpoint = served.daemon.remote(), .token_file = keys / file});
  };
  CHECK_FAILS(Client::connect(served.daemon.remote()), unauthenticated, "token");
  CHECK_FAILS(with("wrong"), unauthenticated, "token");
  CHECK_FAILS(with("blank"), invalid_argument, "is empty");
  CHECK(is_sample(with("notepad").open("model").get("t0")));
  CHECK_FAILS(with("token").evict(), permission_denied, "administrators");
  CHECK(!with("admin").clients().empty());
  CHECK_SAYS(served.daemon.log(), "token is missing or wrong");
  CHECK(served.daemon.log().find("s3cret") == std::string::npos);
}

TEST_CASE("--insecure lets anyone read, and nobody administer" * doctest::skip(!kHasGrpc)) {
  const Served served(vectors(1, 8), {}, {.grpc = true});
  CHECK_FAILS(Client::connect(served.daemon.remote()).unload("model"), permission_denied,
              "administrators");
}

TEST_CASE("client certificates admit callers under TLS" * doctest::skip(!kHasGrpc)) {
  const TempDir keys;
  for (const char* name : {"server", "client", "stranger"}) make_certificate(keys / name);
  const Served served(vectors(1, 8),
                      {"--tls-cert", keys / "server.pem", "--tls-key", keys / "server.key",
                       "--tls-client-ca", keys / "client.pem"},
                      {.grpc = true});
  const auto with = [&](const std::string& authority, const std::string& identity) {
    return Client::connect({.endpoint = "grpcs://" + served.daemon.address(),
                            .tls_ca = keys / (authority + ".pem"),
                            .tls_cert = identity.empty() ? "" : keys / (identity + ".pem"),
                            .tls_key = identity.empty() ? "" : keys / (identity + ".key")});
  };
  CHECK(is_sample(with("server", "client").open("model").get("t0")));
  CHECK_FAILS(with("server", "stranger"), unavailable, "grpcs://");
  CHECK_FAILS(with("server", ""), unavailable, "grpcs://");
  CHECK_FAILS(with("stranger", "client"), unavailable, "grpcs://");
  CHECK_FAILS(Client::connect(served.daemon.remote()), unavailable, "grpc://");
}

TEST_CASE("no path leaves the roots, or tells what is outside them") {
  const Served served;
  const TempDir outside;
  write_sample(outside / "secret", served.tensors);
  const std::string up = "../" + outside.path().filename().native() + "/";
  fs::create_symlink(outside.path(), served.root / "door");
  for (const std::string& way : Words{outside / "", up, "door/", "a/../" + up, served.root / up}) {
    std::string present = outcome([&] { served.open(way + "secret"); });
    const std::string absent = outcome([&] { served.open(way + "absent"); });
    CHECK_SAYS(present, "roots");
    for (std::size_t at = 0; (at = present.find("secret")) != std::string::npos;)
      present.replace(at, 6, "absent");
    CHECK(present == absent);
  }
  CHECK_SAYS(served.daemon.log(), "add the root \"" + outside.path().native() + '"');

  for (const std::string& shard : Words{outside / "secret", up + "secret", "door/secret"}) {
    write_file(served.root / "index.json", R"({"weight_map": {"t0": ")" + shard + "\"}}");
    CHECK_FAILS(served.open("index.json"), bad_checkpoint, "outside the daemon's roots");
  }
  fs::create_symlink(served.path, served.root / "inside");
  CHECK(is_sample(served.open("inside").get("t0")));
  CHECK_FAILS(served.open(std::string("model\0x", 7)), invalid_argument, "no path");
}

TEST_CASE("a link that flips between check and open never leads outside") {
  const Served served;
  const TempDir outside;
  write_sample(outside / "secret", served.tensors, 2);
  const std::jthread flipper([&](const std::stop_token& stop) {
    for (int i = 0; !stop.stop_requested(); ++i) {
      fs::create_symlink(i % 2 ? served.path : outside / "secret", served.root / "next");
      fs::rename(served.root / "next", served.root / "link");
    }
  });
  const Client client = served.daemon.connect();
  int opened = 0;
  int leaked = 0;
  for (int i = 0; i < 100'000 && (i < 1000 || opened < 20); ++i) {
    opened += outcome([&] { leaked += is_sample(client.open("link").get("t0"), 2); }).empty();
  }
  CHECK(opened > 0);
  CHECK(leaked == 0);
}

TEST_CASE("a snapshot as a root reaches its own blobs, and a file as a root only itself") {
  const TempDir hub;
  const std::string snapshot = hub / "models--a--b/snapshots/1";
  write_sample(hub / "models--a--b/blobs/own", vectors(1, 8));
  write_sample(hub / "models--c--d/blobs/other", vectors(1, 8));
  write_sample(hub / "single", vectors(1, 8));
  write_sample(hub / "beside", vectors(1, 8));
  fs::create_directories(snapshot);
  fs::create_symlink("../../blobs/own", snapshot + "/model.safetensors");
  fs::create_symlink("../../../models--c--d/blobs/other", snapshot + "/other.safetensors");
  const Daemon daemon({snapshot, hub / "single"});
  const Client client = daemon.connect();
  for (const std::string& name :
       Words{snapshot, ".", "1", "model.safetensors", "single", hub / "single"}) {
    CHECK(is_sample(client.open(name).get("t0")));
  }
  CHECK_FAILS(client.open("other.safetensors"), checkpoint_not_found, "roots");
  CHECK_FAILS(client.open(hub / "models--a--b/blobs/own"), permission_denied, "roots");
  CHECK_FAILS(client.open(hub / "beside"), permission_denied, "roots");
}

TEST_CASE("a snapshot or a repository as a root reaches the shared blobs that it links to") {
  const TempDir hub;
  const std::string own = "blobs/aa/" + std::string(64, 'a');
  const std::string other = "blobs/bb/" + std::string(64, 'b');
  const std::string snapshot = hub / "models--a--b/snapshots/1";
  for (const std::string& blob : {own, other}) write_sample(hub / blob, vectors(1, 8));
  for (const auto& [link, target] :
       std::map<std::string, std::string>{{hub / "models--a--b/blobs/etag", "../../" + own},
                                          {hub / "models--c--d/blobs/etag", "../../" + other},
                                          {snapshot + "/model.safetensors", "../../blobs/etag"},
                                          {snapshot + "/straight", hub / other},
                                          {snapshot + "/theirs", hub / "models--c--d/blobs/etag"},
                                          {snapshot + "/store", hub / "blobs"}}) {
    fs::create_directories(fs::path(link).parent_path());
    fs::create_symlink(target, link);
  }
  for (const std::string& root : Words{snapshot, hub / "models--a--b"}) {
    const Daemon daemon({root});
    const Client client = daemon.connect();
    CHECK(is_sample(client.open(snapshot).get("t0")));
    for (const std::string& name :
         Words{"/straight", "/theirs", "/store", "/store" + other.substr(5)}) {
      CHECK_FAILS(client.open(snapshot + name), checkpoint_not_found, "roots");
    }
    CHECK_FAILS(client.open(hub / own), permission_denied, "roots");
  }
}

TEST_CASE("a path that is not UTF-8 opens as it is listed, unless two are spelled alike") {
  const TempDir folder;
  const std::string root = folder / "r\xe9";
  write_sample(root + "/é/caf\xe9.pt", vectors(1, 8));
  FileSource source(Roots({{root}}, [](const std::string&) {}));
  const Words listed = source.list({});
  REQUIRE(listed == Words{"\\xc3\\xa9/caf\\xe9.pt"});
  const std::string name = source.open(listed[0], "", {}).name;
  CHECK(name == folder / ("r\\xe9/" + listed[0]));
  CHECK(source.open(name, "", {}).name == name);
  CHECK(source.open("é", "", {}).snapshot->index().size() == 1);
  write_sample(root + "/é/caf\\xe9.pt", vectors(2, 8));
  CHECK_FAILS(source.open(listed[0], "", {}), invalid_argument, "two paths");
}

TEST_CASE("a variant opens under the name of its file") {
  const TempDir folder;
  write_sample(folder / "model.safetensors", vectors(1, 8));
  write_sample(folder / "model.fp16.safetensors", vectors(2, 8));
  FileSource source(Roots::everything());
  const Opened opened = source.open(folder.path(), "", {.variant = "fp16"});
  CHECK(opened.name == folder / "model.fp16.safetensors");
  CHECK(opened.snapshot->index().size() == 2);
  CHECK_FAILS(source.open(opened.name, "", {.variant = "fp16"}), invalid_argument, "only a folder");
}

TEST_CASE("an index of another split names the shards that are there") {
  const Served served;
  write_file(served.root / "m.index.json", R"({"weight_map": {"t0": "m-1-of-3.pt"}})");
  write_sample(served.root / "m-1-of-2.pt", served.tensors);
  CHECK_FAILS(served.open("m.index.json"), bad_checkpoint,
              "another split of the model: \"m-1-of-2.pt\"");
  write_sample(served.root / "m-2-of-3.pt", served.tensors);
  CHECK_FAILS(served.open("m.index.json"), bad_checkpoint, "missing. Is the download incomplete?");
}

TEST_CASE("a worker cannot write to a segment, resize it or punch a hole in it") {
  const Served served(vectors(1, 4096));
  RawClient raw(served.daemon.socket());
  raw.fetch("model", "t0");
  const Frame reply = raw.receive();
  REQUIRE(reply.descriptors.size() == 1);
  const Fd writable(open(reply.descriptors[0].proc_path().c_str(), O_RDWR | O_CLOEXEC));
  for (const int segment : {reply.descriptors[0].get(), writable.get()}) {
    CHECK(pwrite(segment, "x", 1, 0) == -1);
    CHECK(ftruncate(segment, 0) == -1);
    CHECK(ftruncate(segment, kMiB) == -1);
    CHECK(fallocate(segment, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, 4096) == -1);
    CHECK(mmap(nullptr, 4096, PROT_WRITE, MAP_SHARED, segment, 0) == MAP_FAILED);
  }
  CHECK(is_sample(served.open().get("t0")));
}

}  // namespace tensord::test
