#include "client/cli/output_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "store/base/fail.h"
#include "store/base/text.h"
#include "store/base/unique_id.h"

namespace tensord::cli {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kBufferBytes = 256 << 10;

void refuse_to_replace(const fs::path& path, const Checkpoint& source) {
  struct stat status {};
  if (stat(path.c_str(), &status) != 0) return;
  if (!S_ISREG(status.st_mode)) {
    fail(ErrorCode::invalid_argument, "{} exists and is not a file", quote(path.native()));
  }
  // The daemon may see the file under another path, so the path alone does not tell.
  const std::int64_t modified_ns = status.st_mtim.tv_sec * 1'000'000'000 + status.st_mtim.tv_nsec;
  for (const SourceFile& file : source.files()) {
    if (file.inode == status.st_ino && std::cmp_equal(file.size, status.st_size) &&
        file.modified_ns == modified_ns) {
      fail(ErrorCode::invalid_argument, "{} is the source itself. Choose another output.",
           quote(path.native()));
    }
  }
}

}  // namespace

OutputFile::OutputFile(fs::path path, const Checkpoint& source)
    : path_(std::move(path)),
      temporary_(fs::absolute(path_).parent_path() / fmt::format(".tensorctl-{:x}", unique_id())),
      what_("cannot write " + quote(path_.native())) {
  refuse_to_replace(path_, source);
  // Prefer an unnamed file (O_TMPFILE), which leaves nothing behind if this process is killed.
  file_ = Fd(open(temporary_.parent_path().c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, 0666));
  if (file_) return;
  file_ = Fd(open(temporary_.c_str(), O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, 0666), what_);
  has_name_ = true;
}

OutputFile::~OutputFile() {
  if (has_name_) unlink(temporary_.c_str());
}

void OutputFile::write(std::span<const std::byte> bytes) {
  position_ += bytes.size();
  if (pending_.size() + bytes.size() > kBufferBytes) flush();
  if (bytes.size() > kBufferBytes) return write_all(file_.get(), bytes, what_);
  pending_.insert(pending_.end(), bytes.begin(), bytes.end());
}

void OutputFile::seek(std::uint64_t offset) {
  if (std::exchange(position_, offset) == offset) return;
  flush();
  if (lseek(file_.get(), static_cast<off_t>(offset), SEEK_SET) < 0) fail_system(what_);
}

void OutputFile::flush() {
  write_all(file_.get(), pending_, what_);
  pending_.clear();
}

void OutputFile::commit() {
  flush();
  if (fsync(file_.get()) != 0) fail_system(what_);
  if (!has_name_ && linkat(AT_FDCWD, file_.proc_path().c_str(), AT_FDCWD, temporary_.c_str(),
                           AT_SYMLINK_FOLLOW) != 0) {
    fail_system(what_);
  }
  has_name_ = true;
  file_ = {};  // A daemon refuses a file that is open for writing.
  if (rename(temporary_.c_str(), path_.c_str()) != 0) fail_system(what_);
  has_name_ = false;
}

}  // namespace tensord::cli
