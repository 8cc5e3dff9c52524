#include "store/os/file_system.h"

#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <sys/vfs.h>

#include <algorithm>
#include <array>
#include <bit>
#include <fstream>

#include "store/base/fail.h"
#include "store/base/unique_id.h"

namespace tensord {
namespace {

// The numbers of linux/magic.h, which older headers lack.
constexpr std::uint32_t kOverlay = 0x794c7630;
constexpr auto kNetworks = std::to_array<std::uint32_t>(
    {/*NFS*/ 0x6969, /*CIFS*/ 0xff534d42, /*SMB2*/ 0xfe534d42, /*Ceph*/ 0x00c36400});

struct statfs describe(const Fd& file) {
  struct statfs system {};
  if (fstatfs(file.get(), &system) != 0) fail_system("cannot identify the file system");
  return system;
}

bool is_network(const struct statfs& system) {
  return std::ranges::count(kNetworks, static_cast<std::uint32_t>(system.f_type)) > 0;
}

/// Empty if there is no such file.
std::string first_line(const std::string& path) {
  std::string line;
  std::getline(std::ifstream(path), line);
  return line;
}

/// What was mounted as `device`, such as "nfs4 server:/export". Empty if it cannot be found.
std::string mount_source(const std::string& device) {
  std::ifstream mounts("/proc/self/mountinfo");
  for (std::string line; std::getline(mounts, line);) {
    if (line.find(' ' + device + " /") == std::string::npos) continue;
    const std::size_t begin = line.find(" - ") + 3;
    return line.substr(begin, line.rfind(' ') - begin);  // The options name this host.
  }
  return "";
}

/// The kernel hands a device number to the next mount once it is free. This tells its uses apart:
/// a block device counts its media, and a FUSE mount has a folder in /sys that is made for it.
std::string use_of(const std::string& device) {
  for (const char* counter : {"diskseq", "../diskseq"}) {
    std::string count = first_line(fmt::format("/sys/dev/block/{}/{}", device, counter));
    if (!count.empty()) return count;
  }
  struct stat folder {};
  if (stat(("/sys/class/bdi/" + device).c_str(), &folder) != 0) return "";
  return std::to_string(folder.st_ino);
}

}  // namespace

bool is_on_network(const Fd& file) { return is_network(describe(file)); }

std::string file_system_identity(const Fd& file) {
  static const std::string boot = first_line("/proc/sys/kernel/random/boot_id");
  const struct statfs system = describe(file);
  struct stat status {};
  if (fstat(file.get(), &status) != 0) fail_system("cannot read the file's status");
  const std::string device = fmt::format("{}:{}", major(status.st_dev), minor(status.st_dev));
  // A ctime that a kernel took from its clock has a fraction. One that an image dictates has none,
  // or repeats the mtime.
  const bool has_fraction = status.st_ctim.tv_nsec != 0;
  if (has_fraction && is_network(system)) {
    if (std::string source = mount_source(device); !source.empty()) return source;
  }
  // A container's overlay is mounted anew each time that it starts, and hides what lies beneath.
  if (system.f_type == kOverlay) {
    const bool is_unpacked = has_fraction && status.st_ctim.tv_nsec != status.st_mtim.tv_nsec;
    if (is_unpacked) return "overlay";
    if (!has_fraction) return std::to_string(unique_id());
  }
  return fmt::format("{} {} {} {}", boot, device, use_of(device),
                     std::bit_cast<std::uint64_t>(system.f_fsid));
}

}  // namespace tensord
