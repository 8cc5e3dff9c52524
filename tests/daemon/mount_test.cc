// Versions of files on images and other file systems that can look alike.

#include <sched.h>
#include <sys/mount.h>
#include <unistd.h>

#include "tests/daemon/served.h"

namespace tensord::test {
namespace {

namespace fs = std::filesystem;

bool cannot_mount() { return geteuid() != 0 || !fs::exists("/dev/loop-control"); }

/// A file system, mounted for as long as this exists.
struct Mount {
  Mount(std::string at, Words how) : point(std::move(at)) {
    fs::create_directories(point);
    how.insert(how.begin(), "mount");
    how.push_back(point);
    const Output output = run(how);
    require(output.code == 0, "it mounts: " + output.err);
  }
  Mount(const Mount&) = delete;
  ~Mount() { umount2(point.c_str(), MNT_DETACH); }

  const std::string point;
};

/// Two reproducible images, whose files differ in nothing but their values.
struct Images : Served {
  Images() {
    for (const int seed : {1, 2}) {
      write_sample(work / "in/model", tensors, seed);
      require(run({"mksquashfs", work / "in", image(seed), "-all-time", "0"}).code == 0,
              "mksquashfs runs");
    }
  }

  std::string image(int seed) const { return work / (std::to_string(seed) + ".img"); }

  const TempDir work;
};

}  // namespace

TEST_CASE_FIXTURE(Images, "two images with one inode, size and time are two versions" *
                              doctest::skip(cannot_mount())) {
  const Mount one(root / "1", {"-o", "loop,ro", image(1)});
  const Mount two(root / "2", {"-o", "loop,ro", image(2)});
  const Checkpoint first = open("1/model");
  const Checkpoint second = open("2/model");
  REQUIRE(first.files()[0].inode == second.files()[0].inode);
  CHECK(are_samples(first.load(), 1));
  CHECK(are_samples(second.load(), 2));

  daemon.stop(SIGKILL);
  daemon.start();
  CHECK(are_samples(second.load(kAsF32), 2));
  CHECK(open("1/model").version() == first.version());
}

TEST_CASE_FIXTURE(Images, "an image that takes another's place is another version" *
                              doctest::skip(cannot_mount())) {
  std::string name = "m/model";
  SUBCASE("itself") {}
  SUBCASE("under an overlay") { name = "over/model"; }
  std::optional<Checkpoint> earlier;
  for (const int seed : {1, 2}) {
    const Mount mount(root / "m", {"-o", "loop,ro", image(seed)});
    const Mount over(root / "over",
                     {"-t", "overlay", "-olowerdir=" + mount.point + ":" + work / "in", "overlay"});
    if (earlier) CHECK_FAILS(earlier->load(), changed, "reopen");
    earlier = open(name);
    CHECK(are_samples(earlier->load(), seed));
    daemon.stop();
    daemon.start();
  }
}

TEST_CASE("a version outlasts the restart of a container" * doctest::skip(cannot_mount())) {
  const TempDir root;
  const TempDir layers;
  write_sample(root / "volume", vectors(2, 8));
  write_sample(layers / "image/baked", vectors(2, 8));
  fs::last_write_time(layers / "image/baked", {});
  fs::create_directories(layers / "empty");
  fs::create_directories(root / "image");
  const std::string options = "lowerdir=" + layers / "image:" + layers / "empty";
  Daemon daemon(
      {root.path()}, {.prepare = [&] {
        require(unshare(CLONE_NEWNS) == 0 &&
                    mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr) == 0 &&
                    mount("overlay", (root / "image").c_str(), "overlay", 0, options.c_str()) == 0,
                "the daemon gets mounts of its own");
      }});
  const std::vector checkpoints{daemon.connect().open("volume"),
                                daemon.connect().open("image/baked")};
  daemon.stop(SIGKILL);
  const Mount takes_the_device_number(layers / "other", {"-t", "tmpfs", "tmpfs"});
  daemon.start();
  for (const Checkpoint& checkpoint : checkpoints) CHECK(are_samples(checkpoint.load()));
}

}  // namespace tensord::test
