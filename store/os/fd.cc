#include "store/os/fd.h"

#include <fcntl.h>
#include <unistd.h>

#include <array>

#include "store/base/fail.h"
#include "store/base/text.h"

namespace tensord {

Fd::Fd(int result, std::string_view what) : descriptor_(result) {
  if (result < 0) fail_system(what);
}

Fd::~Fd() {
  if (descriptor_ >= 0) close(descriptor_);
}

std::string Fd::proc_path() const { return fmt::format("/proc/self/fd/{}", descriptor_); }

Fd Fd::reopen() const {
  return {open(proc_path().c_str(), O_RDONLY | O_CLOEXEC), "cannot open the file"};
}

Fd Fd::duplicate(int descriptor) {
  return {fcntl(descriptor, F_DUPFD_CLOEXEC, 0), "cannot pass on a descriptor"};
}

void write_all(int descriptor, std::span<const std::byte> bytes, std::string_view what,
               std::optional<std::uint64_t> offset) {
  while (!bytes.empty()) {
    const ssize_t written = TEMP_FAILURE_RETRY(
        offset ? pwrite(descriptor, bytes.data(), bytes.size(), static_cast<off_t>(*offset))
               : write(descriptor, bytes.data(), bytes.size()));
    if (written < 0) fail_system(what);
    bytes = bytes.subspan(written);
    if (offset) *offset += written;
  }
}

void read_all(int descriptor, std::span<std::byte> out, std::string_view what,
              std::uint64_t offset) {
  while (!out.empty()) {
    const ssize_t got =
        TEMP_FAILURE_RETRY(pread(descriptor, out.data(), out.size(), static_cast<off_t>(offset)));
    if (got <= 0) fail_system(what, got < 0 ? errno : EIO);
    out = out.subspan(got);
    offset += got;
  }
}

std::string read_file(const std::string& path) {
  constexpr std::size_t kMaxBytes = 16 << 20;
  const std::string what = "cannot read " + quote(path);
  const Fd file(open(path.c_str(), O_RDONLY | O_CLOEXEC), what);
  std::string text;
  std::array<char, 8192> buffer{};
  while (const ssize_t got = TEMP_FAILURE_RETRY(read(file.get(), buffer.data(), buffer.size()))) {
    if (got < 0) fail_system(what);
    if (text.append(buffer.data(), got).size() > kMaxBytes) fail_system(what, EFBIG);
  }
  return text;
}

}  // namespace tensord
