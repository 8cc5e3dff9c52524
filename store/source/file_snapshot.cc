#include "store/source/file_snapshot.h"

#include <sys/mman.h>

#include <algorithm>

#include "store/base/digest.h"
#include "store/base/fail.h"
#include "store/base/text.h"
#include "store/format/format.h"
#include "store/plan/fill.h"

namespace tensord {
namespace {

constexpr std::size_t kMaxFiles = 4096;

/// Numbers the files as a reader opens them.
class Collector final : public Siblings {
 public:
  explicit Collector(std::function<const Member&(const std::string&)> add) : add_(std::move(add)) {}

  Input open(const std::string& name) override {
    if (opened_.size() == kMaxFiles) {
      fail(ErrorCode::limit, "it has more than {} files, the limit", kMaxFiles);
    }
    const MappedFile& file = *add_(name).file;
    opened_.push_back(file.bytes());
    return {name, file.bytes(), static_cast<std::uint32_t>(opened_.size() - 1),
            file.descriptor().get()};
  }

  std::vector<Bytes> opened() const override { return opened_; }

 private:
  std::function<const Member&(const std::string&)> add_;
  std::vector<Bytes> opened_;
};

std::string version_of(const Index& index, const std::vector<Member>& members) {
  Digest layout;
  Digest copy;
  for (const Member& member : members) {
    const FileStamp& stamp = member.file->stamp();
    layout.add({stamp.size, static_cast<std::uint64_t>(stamp.modified_ns)});
    copy.add({stamp.inode, static_cast<std::uint64_t>(stamp.changed_ns)});
    copy.add(member.file->file_system());
  }
  for (const Entry& entry : index.contents().entries) {
    layout.add({entry.name.size(), entry.shape.size(), static_cast<std::uint64_t>(entry.dtype),
                entry.file, entry.offset});
    layout.add(entry.name);
    layout.add(std::as_bytes(std::span(entry.shape)));
  }
  return fmt::format("{:.16}-{:.16}", layout.text(), copy.text());
}

/// Calls visit(file, extent) for the extents of `parts`, joining those that are close together.
template <typename ExtentOf, typename Visit>
void for_each_extent(Parts parts, const ExtentOf& extent_of, const Visit& visit) {
  constexpr std::uint64_t kClose = 256 << 10;
  std::uint32_t file = 0;
  Extent joined;
  for (const Part& part : parts) {
    const Extent next = extent_of(part);
    if (next.begin == next.end) continue;
    const bool is_open = joined.begin != joined.end;
    if (is_open && part.plan->entry->file == file && next.begin <= joined.end + kClose &&
        next.end >= joined.begin) {
      joined = {std::min(joined.begin, next.begin), std::max(joined.end, next.end)};
      continue;
    }
    if (is_open) visit(file, joined);
    file = part.plan->entry->file;
    joined = next;
  }
  if (joined.begin != joined.end) visit(file, joined);
}

/// What is worth reading in one sweep for `part`.
Extent sweep_extent(const Part& part) {
  const Plan& plan = *part.plan;
  // Every part of a transposed tensor spans nearly all of it, so the first reads for the rest.
  const bool is_strided = !plan.entry->strides.empty();
  if (is_strided && part.first > 0) return {};
  const Part wanted = is_strided ? Part{&plan, 0, plan.elements} : part;
  const Extent extent = source_extent(wanted);
  constexpr std::uint64_t kSparse = 64;
  const bool is_sparse =
      (extent.end - extent.begin) / kSparse > byte_size(plan.entry->dtype, wanted.count);
  return is_sparse ? Extent{} : extent;
}

}  // namespace

FileSnapshot::FileSnapshot(const Member& main, const OpenMember& open_sibling)
    : index_(read_members(main, open_sibling)), version_(version_of(index_, members_)) {
  for (const auto& file : files_) pagers_.emplace_back(*file);
}

Index FileSnapshot::read_members(const Member& main, const OpenMember& open_sibling) {
  Collector collector([&](const std::string& name) -> const Member& {
    members_.push_back(members_.empty() ? main : open_sibling(name));
    files_.push_back(members_.back().file);
    return members_.back();
  });
  std::optional<Index> index;
  read_files([&] { index.emplace(read_index(collector.open(main.name), collector)); });
  return std::move(*index);
}

/// Runs `read` over any of the files. If one changed meanwhile, that is the error to report.
void FileSnapshot::read_files(const std::function<void()>& read) const {
  const auto finish = [&] {
    for (const auto& file : files_) file->mapping().advise(0, file->bytes().size(), MADV_DONTNEED);
    for (const auto& file : files_) file->check(Ask::server);
  };
  try {
    read();
  } catch (const Error&) {
    finish();
    throw;
  }
  finish();
}

bool FileSnapshot::is_made_of(const Member& main, const OpenMember& open_sibling) const {
  const auto same = [](const Member& a, const Member& b) {
    return a.file == b.file && a.direct == b.direct;
  };
  return same(main, members_[0]) &&
         std::all_of(members_.begin() + 1, members_.end(),
                     [&](const Member& member) { return same(member, open_sibling(member.name)); });
}

Snapshot::State FileSnapshot::state() const {
  using enum MappedFile::Health;
  auto worst = intact;
  for (const auto& file : files_) worst = std::max(worst, file->health(Ask::cache));
  return worst == intact ? State::current : worst == deleted ? State::outdated : State::broken;
}

void FileSnapshot::prefetch(Parts parts, const Poll& poll) const {
  for_each_extent(parts, sweep_extent,
                  [&](std::uint32_t file, Extent extent) { pagers_[file].map(extent, poll); });
}

// Left to themselves, workers fault the pages in as their code touches them, and the disk seeks.
void FileSnapshot::read_in(Parts parts, const Poll& poll) const {
  std::optional<std::int64_t> room;
  for_each_extent(parts, source_extent, [&](std::uint32_t file, Extent extent) {
    pagers_[file].read_in(extent, room, poll);
  });
}

void FileSnapshot::read_around(Parts parts, const Poll& poll) const {
  for_each_extent(parts, sweep_extent, [&](std::uint32_t file, Extent extent) {
    pagers_[file].read_around(extent, poll);
  });
}

void FileSnapshot::read(Parts parts, std::byte* out, const Poll& /*poll*/) const {
  try {
    for (const Part& part : parts) {
      fill(part, files_[part.plan->entry->file]->bytes(), out + (part.offset - parts[0].offset));
    }
  } catch (const Error&) {
    check(parts, Ask::server);  // An unpacker that fails on a changed file has found no damage.
    throw;
  }
}

void FileSnapshot::release(Parts parts) const {
  const auto extent_of = [&](const Part& part) {
    const Entry& entry = *part.plan->entry;
    return entry.unpacker ? Extent{0, files_[entry.file]->bytes().size()} : source_extent(part);
  };
  for_each_extent(parts, extent_of,
                  [&](std::uint32_t file, Extent extent) { pagers_[file].unmap(extent); });
}

void FileSnapshot::check(Parts parts, Ask ask) const {
  std::vector<bool> checked(files_.size());
  for (const Part& part : parts) {
    const std::uint32_t file = part.plan->entry->file;
    if (!checked[file]) files_[file]->check(ask);
    checked[file] = true;
  }
}

void FileSnapshot::verify(const Poll& poll) const {
  for (const auto& check : index_.contents().checks) read_files([&] { check(poll); });
}

}  // namespace tensord
