// Usage: faulty_fs FOLDER MOUNTPOINT
//
// Shows FOLDER through FUSE, and lets the kernel cache attributes as a network mount does. Reads
// past a file's first 256 KiB hang while FOLDER/hang exists, and fail while FOLDER/fail does.
// FOLDER/hanging appears once a read hangs. While FOLDER/freeze exists, even stat hangs. While
// FOLDER/reads exists, each read adds its offset and size to it.
#define FUSE_USE_VERSION 31
#include <fcntl.h>
#include <fuse.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdint>
#include <cstdio>
#include <string>

namespace {

int folder = -1;

bool is_set(const char* flag) { return faccessat(folder, flag, F_OK, 0) == 0; }

void hang_while(const char* flag) {
  if (is_set(flag)) close(openat(folder, "hanging", O_WRONLY | O_CREAT, 0600));
  while (is_set(flag)) usleep(2000);
}

int on_getattr(const char* path, struct stat* status, fuse_file_info* /*file*/) {
  hang_while("freeze");
  return fstatat(folder, path + 1, status, AT_EMPTY_PATH) == 0 ? 0 : -errno;
}

int on_open(const char* path, fuse_file_info* file) {
  const int descriptor = openat(folder, path + 1, O_RDONLY);
  file->fh = descriptor;
  return descriptor < 0 ? -errno : 0;
}

int on_read(const char* /*path*/, char* out, size_t size, off_t offset, fuse_file_info* file) {
  if (offset >= 256 << 10) {
    hang_while("hang");
    if (is_set("fail")) return -EIO;
  }
  const ssize_t got = pread(static_cast<int>(file->fh), out, size, offset);
  if (const int log = openat(folder, "reads", O_WRONLY | O_APPEND); log >= 0) {
    dprintf(log, "%jd %zd\n", static_cast<std::intmax_t>(offset), got);
    close(log);
  }
  return static_cast<int>(got);
}

int on_release(const char* /*path*/, fuse_file_info* file) {
  return close(static_cast<int>(file->fh));
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3) return 2;
  folder = open(argv[1], O_RDONLY | O_DIRECTORY);
  fuse_operations operations{};
  operations.getattr = on_getattr;
  operations.open = on_open;
  operations.read = on_read;
  operations.release = on_release;
  std::string foreground = "-f";
  std::string options = "-oro,attr_timeout=3600,entry_timeout=0,max_idle_threads=16";
  std::array arguments{argv[0], foreground.data(), options.data(), argv[2]};
  return fuse_main(arguments.size(), arguments.data(), &operations, nullptr);
}
