#include "store/os/machine.h"

#include "tests/support/expect.h"
#include "tests/support/sample.h"

namespace tensord::test {

TEST_CASE(
    "the memory is the least of RAM and the limits of a cgroup, and page cache counts as free") {
  const TempDir root;
  write_file(root / "proc/meminfo",
             "MemTotal:  1000 kB\nMemAvailable: 900 kB\nShmem: 100 kB\nShmemHugePages: 7 kB\n");
  write_file(root / "proc/self/status", "Name:\ttensord\nRssAnon:\t  12 kB\nVmPTE:\t 3 kB\n");
  CHECK(MemoryGauge(root.path()).read().total == 1000 << 10);

  SUBCASE("cgroup v2, where the limit is an ancestor's") {
    write_file(root / "proc/self/cgroup", "0::/pod/container\n");
    write_file(root / "sys/fs/cgroup/pod/container/memory.max", "max\n");
    write_file(root / "sys/fs/cgroup/pod/memory.max", "500000\n");
    write_file(root / "sys/fs/cgroup/pod/memory.current", "300000\n");
    write_file(root / "sys/fs/cgroup/pod/memory.stat",
               "shmem 30000\ninactive_file 50000\nactive_file 10000\n");
  }
  SUBCASE("cgroup v2, where memory.high is the lower") {
    write_file(root / "proc/self/cgroup", "0::/unit\n");
    write_file(root / "sys/fs/cgroup/unit/memory.max", "900000\n");
    write_file(root / "sys/fs/cgroup/unit/memory.high", "500000\n");
    write_file(root / "sys/fs/cgroup/unit/memory.current", "300000\n");
    write_file(root / "sys/fs/cgroup/unit/memory.stat", "active_file 60000\n");
  }
  SUBCASE("cgroup v1, of which a container sees only its own") {
    write_file(root / "proc/self/cgroup", "5:cpu:/a\n4:memory:/docker/1\n0::/\n");
    write_file(root / "sys/fs/cgroup/memory/memory.limit_in_bytes", "500000\n");
    write_file(root / "sys/fs/cgroup/memory/memory.usage_in_bytes", "300000\n");
    write_file(root / "sys/fs/cgroup/memory/memory.stat",
               "shmem 1\ntotal_shmem 30000\ntotal_inactive_file 60000\n");
  }
  const MemoryState state = MemoryGauge(root.path()).read();
  CHECK(state.total == 500'000);
  CHECK(state.available == 260'000);
  CHECK(state.own == 15 << 10);
}

TEST_CASE("the cores are no more than the cgroup's quota, rounded up") {
  const TempDir root;
  const unsigned all = usable_cores(root.path());
  std::string quota;
  SUBCASE("cgroup v2, where the quota is an ancestor's") {
    write_file(root / "proc/self/cgroup", "0::/pod/container\n");
    write_file(root / "sys/fs/cgroup/pod/container/cpu.max", "max 100000\n");
    CHECK(usable_cores(root.path()) == all);
    write_file(quota = root / "sys/fs/cgroup/pod/cpu.max", "50000 100000\n");
  }
  SUBCASE("cgroup v1") {
    write_file(root / "proc/self/cgroup", "6:cpuset:/b\n5:cpu,cpuacct:/a\n0::/\n");
    write_file(root / "sys/fs/cgroup/cpu/a/cpu.cfs_period_us", "100000\n");
    write_file(quota = root / "sys/fs/cgroup/cpu/a/cpu.cfs_quota_us", "-1\n");
    CHECK(usable_cores(root.path()) == all);
    write_file(quota, "50000\n");
  }
  CHECK(usable_cores(root.path()) == 1);
  write_file(quota, "150000 100000\n");
  CHECK(usable_cores(root.path()) == std::min(all, 2U));
}

}  // namespace tensord::test
