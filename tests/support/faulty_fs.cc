// Usage: faulty_fs FOLDER MOUNTPOINT [one-head]
//
// Shows FOLDER through FUSE, and misbehaves while files of these names exist in it:
//
//   hang       Reads past a file's first 256 KiB hang. The file "hanging" appears once one does.
//   fail       Those reads fail.
//   freeze     Even stat hangs.
//   no-direct  O_DIRECT is refused.
//   distant    Each read takes 3 ms, however many there are at once.
//   reads      Each read adds a line to this file: its offset, its size and how many files are
//   being
//              read. A stat adds "-1 0 0".
//
// With one head it serves one request at a time, in order, at 200 MB/s.
// As on a network mount, the kernel keeps pages between opens, and attributes for half a second.

#define FUSE_USE_VERSION 312
#include <dirent.h>
#include <fcntl.h>
#include <fuse.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdint>
#include <cstdio>
#include <map>
#include <mutex>
#include <string>

namespace {

int folder = -1;
bool has_one_head = false;

bool is_set(const char* flag) { return faccessat(folder, flag, F_OK, 0) == 0; }

void hang_while(const char* flag) {
  if (is_set(flag)) close(openat(folder, "hanging", O_WRONLY | O_CREAT, 0600));
  while (is_set(flag)) usleep(2000);
}

void log(std::intmax_t offset, std::intmax_t size, std::size_t files) {
  if (const int file = openat(folder, "reads", O_WRONLY | O_APPEND); file >= 0) {
    dprintf(file, "%jd %jd %zu\n", offset, size, files);
    close(file);
  }
}

/// Counts a read of `path` in or out, and returns how many files are being read.
std::size_t count_read(const char* path, int change) {
  static std::mutex mutex;
  static std::map<std::string, int> reads;
  const std::lock_guard lock(mutex);
  if ((reads[path] += change) == 0) reads.erase(path);
  return reads.size();
}

int on_getattr(const char* path, struct stat* status, fuse_file_info* /*file*/) {
  hang_while("freeze");
  log(-1, 0, 0);
  return fstatat(folder, path + 1, status, AT_EMPTY_PATH) == 0 ? 0 : -errno;
}

int on_readdir(const char* path, void* out, fuse_fill_dir_t add, off_t /*offset*/,
               fuse_file_info* /*file*/, fuse_readdir_flags /*flags*/) {
  DIR* entries = fdopendir(openat(folder, (std::string(".") + path).c_str(), O_RDONLY));
  if (entries == nullptr) return -errno;
  while (const dirent* entry = readdir(entries)) add(out, entry->d_name, nullptr, 0, {});
  return closedir(entries);
}

int on_open(const char* path, fuse_file_info* file) {
  if ((file->flags & O_DIRECT) != 0 && is_set("no-direct")) return -EINVAL;
  const int descriptor = openat(folder, path + 1, O_RDONLY);
  file->fh = descriptor;
  file->keep_cache = 1;
  return descriptor < 0 ? -errno : 0;
}

int on_read(const char* path, char* out, size_t size, off_t offset, fuse_file_info* file) {
  if (offset + size > 256 << 10) {
    hang_while("hang");
    if (is_set("fail")) return -EIO;
  }
  const ssize_t got = pread(static_cast<int>(file->fh), out, size, offset);
  log(offset, got, count_read(path, 1));
  if (is_set("distant")) usleep(3000);
  if (has_one_head) usleep(size / 200);
  count_read(path, -1);
  return static_cast<int>(got);
}

int on_release(const char* /*path*/, fuse_file_info* file) {
  return close(static_cast<int>(file->fh));
}

}  // namespace

int main(int argc, char** argv) {
  if (argc < 3) return 2;
  has_one_head = argc > 3;
  folder = open(argv[1], O_RDONLY | O_DIRECTORY);
  fuse_operations operations{};
  operations.getattr = on_getattr;
  operations.readdir = on_readdir;
  operations.open = on_open;
  operations.read = on_read;
  operations.release = on_release;
  std::string foreground = "-f";
  std::string single = has_one_head ? "-s" : "-f";
  // There are more threads than reads that can hang, so that some are left for other calls.
  std::string options =
      "-oro,attr_timeout=0.5,entry_timeout=0,max_threads=128,max_idle_threads=128";
  std::array arguments{argv[0], foreground.data(), single.data(), options.data(), argv[2]};
  return fuse_main(arguments.size(), arguments.data(), &operations, nullptr);
}
