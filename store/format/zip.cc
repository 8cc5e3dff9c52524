// Reads a zip archive's directory with libzip, after checking the limits that libzip lacks. The
// members' data is read without libzip, as regions of the file.
#include "store/format/zip.h"

#include <zip.h>
#include <zlib.h>

#include <algorithm>
#include <exception>

#include "store/base/fail.h"
#include "store/base/text.h"
#include "store/format/cursor.h"
#include "store/format/inflate.h"
#include "store/os/ledger.h"

namespace tensord {
namespace {

constexpr std::uint64_t kTailBytes = 66 << 10;  // The end records, and the longest comment.

template <typename Number>
Number field(std::string_view record, std::size_t at) {
  Cursor cursor(std::as_bytes(std::span(record)), "the zip directory");
  cursor.take(at);
  return cursor.read<Number>();
}

struct EndRecord {
  std::uint64_t members = 0;
  std::uint64_t directory_bytes = 0;
  std::uint64_t directory_start = 0;
  /// Where the archive starts, since its offsets count from there, and where it ends.
  std::uint64_t start = 0;
  std::uint64_t end = 0;
};

constexpr std::size_t kEndBytes = 22;

/// The end record at `at` in the archive's `tail`, or the zip64 record that it stands for.
EndRecord end_record(const Region& archive, std::string_view tail, std::size_t at) {
  constexpr std::size_t kLocatorBytes = 20;
  constexpr std::size_t kZip64Bytes = 56;
  const std::uint64_t position = archive.size() - tail.size() + at;
  EndRecord record{.members = field<std::uint16_t>(tail, at + 10),
                   .directory_bytes = field<std::uint32_t>(tail, at + 12),
                   .directory_start = field<std::uint32_t>(tail, at + 16),
                   .end = position + kEndBytes + field<std::uint16_t>(tail, at + 20)};
  record.start = position - record.directory_bytes - record.directory_start;
  if (at >= kLocatorBytes && tail.substr(at - kLocatorBytes).starts_with("PK\6\7")) {
    const auto offset = std::min(field<std::uint64_t>(tail, at - 12), archive.size());
    const std::string wide = archive.text(offset, std::min(kZip64Bytes, archive.size() - offset));
    record.start = position - kLocatorBytes - kZip64Bytes - offset;
    if (wide.size() == kZip64Bytes && wide.starts_with("PK\6\6")) {
      record.members = field<std::uint64_t>(wide, 32);
      record.directory_bytes = field<std::uint64_t>(wide, 40);
      record.directory_start = field<std::uint64_t>(wide, 48);
    }
  }
  return record;
}

/// The last end record, or zeros. It is checked here first because libzip has no limits: it
/// allocates for the member count in anything that looks like an end record.
EndRecord last_end_record(const Region& archive) {
  const std::uint64_t size = std::min(archive.size(), kTailBytes);
  const std::string tail = archive.text(archive.size() - size, size);
  EndRecord last;
  for (std::size_t at = 0; (at = tail.find("PK\5\6", at)) < size && at + kEndBytes <= size; ++at) {
    last = end_record(archive, tail, at);
    check_limit(last.members, kMaxZipMembers, "zip members");
  }
  return last;
}

/// Refuses a file that is several archives joined together, because zip readers disagree on which
/// of them to read.
void refuse_concatenated(const Region& archive, const EndRecord& last) {
  if (last.start == 0 || last.start >= last.end || last.end > archive.size()) return;
  // The last record of a file that is cut short may be that of an archive stored within it.
  const bool follows_another =
      last.start >= kEndBytes && archive.text(last.start - kEndBytes, 4) == "PK\5\6";
  if (follows_another || last.end == archive.size()) {
    fail(ErrorCode::bad_checkpoint,
         "it is several zip archives end to end, as in a distributed checkpoint of PyTorch: the "
         "last starts at byte {}. Save each object to a file of its own.",
         with_commas(last.start));
  }
}

/// The directory, with no name marked as UTF-8. PyTorch marks every name so, whatever its bytes,
/// and libzip refuses the archive for one that is not.
std::string unmarked_directory(const Region& archive, const EndRecord& last) {
  constexpr std::size_t kFixedBytes = 46;
  if (last.directory_start > archive.size() ||
      last.directory_bytes > archive.size() - last.directory_start) {
    return {};
  }
  check_limit(last.directory_bytes, kMaxZipDirectoryBytes, "bytes of zip directory");
  std::string directory = archive.text(last.directory_start, last.directory_bytes);
  // The end record's count may have overflowed its 16 bits.
  Allowance members(kMaxZipMembers, "zip members");
  for (std::size_t at = 0;
       at + kFixedBytes <= directory.size() && directory.compare(at, 4, "PK\1\2") == 0;) {
    members.spend();
    directory[at + 9] &= ~0x08;
    const auto length = [&](std::size_t of) { return field<std::uint16_t>(directory, at + of); };
    at += kFixedBytes + length(28) + length(30) + length(32);
  }
  return directory;
}

/// libzip over a region.
class Directory {
 public:
  Directory(const Region& archive, const EndRecord& last)
      : archive_(archive.part(0, archive.size())),
        directory_(unmarked_directory(archive, last)),
        directory_start_(last.directory_start),
        // libzip takes this from malloc: up to 300 bytes for a record of 50.
        reservation_(Expense::requests, bytes_amount(6 * directory_.size())) {
    zip_error_init(&error_);
    zip_source_t* source = zip_source_function_create(serve, this, &error_);
    if (source == nullptr) throw std::bad_alloc();
    zip_.reset(zip_open_from_source(source, ZIP_RDONLY, &error_));
    if (!zip_) zip_source_free(source);
    const std::string cause = zip_error_strerror(&error_);
    zip_error_fini(&error_);
    if (thrown_) std::rethrow_exception(thrown_);
    if (!zip_) {
      fail(ErrorCode::bad_checkpoint,
           "it starts as a zip archive, but its directory is missing or damaged ({}){}", cause,
           download_hint(archive.ends_file() && last.end != archive.size()));
    }
  }

  std::uint64_t size() const { return zip_get_num_entries(zip_.get(), 0); }

  ZipMember member(std::uint64_t index) {
    zip_stat_t stat;
    const char* name = zip_get_name(zip_.get(), index, ZIP_FL_ENC_RAW);
    if (name == nullptr || zip_stat_index(zip_.get(), index, ZIP_FL_ENC_RAW, &stat) != 0) {
      fail(ErrorCode::bad_checkpoint, "the zip directory is damaged: {}", zip_strerror(zip_.get()));
    }
    const bool is_encrypted = stat.encryption_method != ZIP_EM_NONE;
    const bool has_data = stat.comp_size > 0 && !is_encrypted;
    return {.name = name,
            .packed = archive_.part(has_data ? data_start(index, name) : 0, stat.comp_size),
            .size = stat.size,
            .crc = stat.crc,
            .method = stat.comp_method,
            .is_encrypted = is_encrypted};
  }

  /// Each member's data is found through its own header, which on a network mount is a round trip.
  /// So this has those of the next `count` read at once, from where they lie if members are in
  /// order.
  void expect_headers(std::uint64_t first, std::uint64_t count, std::uint64_t start) const {
    constexpr std::uint64_t kFixedBytes = 30;
    constexpr std::uint64_t kMostExtraBytes = 128;  // Padding, zip64 sizes and a data descriptor.
    constexpr std::uint64_t kReadAheadBytes = 16 << 10;
    zip_stat_t stat;
    for (std::uint64_t i = 0, hinted = 0; i < count; ++i) {
      if (zip_stat_index(zip_.get(), first + i, ZIP_FL_ENC_RAW, &stat) != 0) return;
      const std::uint64_t header = kFixedBytes + std::string_view(stat.name).size();
      if (start >= hinted) {
        const std::uint64_t size = std::max(header + (i + 3) * kMostExtraBytes, kReadAheadBytes);
        archive_.expect(start, size);
        hinted = start + size - (i + 3) * kMostExtraBytes;
      }
      start += header + stat.comp_size;
    }
  }

 private:
  /// Where a member's data starts. libzip has no call for this, so it is asked for the member's
  /// first byte, and the position that it reads from is noted.
  std::uint64_t data_start(std::uint64_t index, std::string_view name) {
    const std::unique_ptr<zip_file_t, decltype(&zip_fclose)> file(
        zip_fopen_index(zip_.get(), index, ZIP_FL_COMPRESSED), zip_fclose);
    char first = 0;
    const bool found = file && zip_fread(file.get(), &first, 1) == 1;
    if (thrown_) std::rethrow_exception(thrown_);
    if (!found) {
      fail(ErrorCode::bad_checkpoint, "the zip member {} is not where the directory says",
           quote(name));
    }
    return last_read_;
  }

  std::int64_t read(void* out, std::uint64_t size) {
    size = std::min(size, archive_.size() - position_);
    if (!zip_) directory_bytes_.spend(size);
    // libzip reads the directory a field at a time, which would be a system call each.
    if (position_ < buffer_start_ || position_ + size > buffer_start_ + buffer_.size()) {
      const std::uint64_t wanted = std::max<std::uint64_t>(size, zip_ ? 256 : kTailBytes);
      buffer_ = archive_.text(position_, std::min(wanted, archive_.size() - position_));
      buffer_start_ = position_;
      const std::uint64_t from = std::max(position_, directory_start_);
      if (from - position_ < buffer_.size() && from - directory_start_ < directory_.size()) {
        directory_.copy(&buffer_[from - position_], buffer_.size() - (from - position_),
                        from - directory_start_);
      }
    }
    buffer_.copy(static_cast<char*>(out), size, position_ - buffer_start_);
    last_read_ = position_;
    position_ += size;
    return size;
  }

  std::int64_t answer(zip_source_cmd_t command, void* data, std::uint64_t size) {
    switch (command) {
      case ZIP_SOURCE_READ: return read(data, size);
      case ZIP_SOURCE_TELL: return position_;
      case ZIP_SOURCE_SUPPORTS: return ZIP_SOURCE_SUPPORTS_SEEKABLE;
      case ZIP_SOURCE_ERROR: return zip_error_to_data(&error_, data, size);
      case ZIP_SOURCE_SEEK: {
        const auto to =
            zip_source_seek_compute_offset(position_, archive_.size(), data, size, &error_);
        if (to < 0) return -1;
        position_ = to;
        return 0;
      }
      case ZIP_SOURCE_STAT: {
        auto* stat = static_cast<zip_stat_t*>(data);
        stat->size = archive_.size();
        stat->valid |= ZIP_STAT_SIZE;
        return sizeof(*stat);
      }
      default: return 0;
    }
  }

  static zip_int64_t serve(void* self, void* data, zip_uint64_t size, zip_source_cmd_t command) {
    auto& directory = *static_cast<Directory*>(self);
    try {
      return directory.answer(command, data, size);
    } catch (...) {
      directory.thrown_ = std::current_exception();
      zip_error_set(&directory.error_, ZIP_ER_READ, 0);
      return -1;
    }
  }

  Region archive_;
  /// Read in place of the archive's own bytes.
  std::string directory_;
  std::uint64_t directory_start_;
  Reservation reservation_;
  Allowance directory_bytes_{kMaxZipDirectoryBytes, "bytes of zip directory"};
  std::uint64_t position_ = 0;
  std::uint64_t last_read_ = 0;
  std::string buffer_;
  std::uint64_t buffer_start_ = 0;
  zip_error_t error_{};
  std::exception_ptr thrown_;
  // Last, because discarding it calls serve().
  std::unique_ptr<zip_t, decltype(&zip_discard)> zip_{nullptr, zip_discard};
};

void check_crc(const ZipMember& member, const Poll& poll) {
  const Region content = member.open();
  const std::uint64_t step = std::min<std::uint64_t>(content.size(), 1 << 20);
  const Reservation reservation(Expense::buffers, bytes_amount(step));
  std::vector<std::byte> buffer(step);
  uLong crc = 0;
  for (std::uint64_t at = 0; at < content.size(); at += buffer.size()) {
    poll();
    buffer.resize(std::min<std::uint64_t>(buffer.size(), content.size() - at));
    content.copy(at, buffer);
    crc = crc32_z(crc, reinterpret_cast<const Bytef*>(buffer.data()), buffer.size());
  }
  if (crc != member.crc) {
    fail(ErrorCode::bad_checkpoint, "the zip member {} fails its CRC. Download the file again.",
         quote(member.name));
  }
}

}  // namespace

Region ZipMember::open() const {
  if (is_encrypted) fail(ErrorCode::unsupported, "the zip member {} is encrypted", quote(name));
  if (method == ZIP_CM_STORE) return packed.part(0, size);
  if (method == ZIP_CM_DEFLATE) return inflated(packed, size);
  fail(ErrorCode::unsupported,
       "the zip member {} has compression method {}. Zip it again, stored or deflated.",
       quote(name), method);
}

Zip::Zip(const Region& archive) : members_(std::make_shared<std::vector<ZipMember>>()) {
  const EndRecord last = last_end_record(archive);
  refuse_concatenated(archive, last);
  Directory directory(archive, last);
  trailing_ = archive.from(std::min(last.end, archive.size()));
  check_limit(directory.size(), kMaxZipMembers, "zip members");
  members_->reserve(directory.size());
  std::uint64_t next_header = 0;
  for (std::uint64_t index = 0; index < directory.size(); ++index) {
    poll_sometimes();
    constexpr std::uint64_t kHeadersAtOnce = 64;
    if (index % kHeadersAtOnce == 0) directory.expect_headers(index, kHeadersAtOnce, next_header);
    ZipMember member = directory.member(index);
    if (member.packed.size() > 0) {
      next_header = member.packed.offset() - archive.offset() + member.packed.size();
    }
    if (!member.name.ends_with('/')) by_name_.push_back(&members_->emplace_back(std::move(member)));
  }
  std::ranges::stable_sort(by_name_, {}, &ZipMember::name);
}

const ZipMember* Zip::find(std::string_view name) const {
  const auto after = std::ranges::upper_bound(
      by_name_, name, {}, [](const ZipMember* member) { return std::string_view(member->name); });
  return after != by_name_.begin() && after[-1]->name == name ? after[-1] : nullptr;
}

std::function<void(const Poll&)> Zip::crc_check() const {
  return [members = members_](const Poll& poll) {
    for (const ZipMember& member : *members) {
      // torch.serialization.set_crc32_options(False) writes zeros.
      if (member.crc != 0) check_crc(member, poll);
    }
  };
}

}  // namespace tensord
