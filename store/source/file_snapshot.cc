#include "store/source/file_snapshot.h"

#include <algorithm>
#include <numeric>

#include "store/base/digest.h"
#include "store/base/fail.h"
#include "store/format/quantised/settings.h"
#include "store/os/machine.h"
#include "store/source/reading.h"

namespace tensord {
namespace {

/// A read of less than this is not worth staging in whole huge pages.
constexpr std::uint64_t kSmallRead = 1 << 20;

std::string version_of(const Index& index, Files files) {
  Digest layout;
  Digest copy;
  for (const auto& file : files) {
    const FileStamp& stamp = file->stamp();
    layout.add({stamp.size, static_cast<std::uint64_t>(stamp.modified_ns)});
    copy.add({stamp.inode, static_cast<std::uint64_t>(stamp.changed_ns)});
    copy.add(file->file_system());
  }
  for (const Entry& entry : index.contents().entries) {
    layout.add({entry.name.size(), entry.shape.size(), static_cast<std::uint64_t>(entry.dtype),
                entry.file, entry.offset});
    layout.add(entry.name);
    layout.add(std::as_bytes(std::span(entry.shape)));
  }
  for (const auto& [start, settings] : index.contents().quantisation)
    layout.add(start + settings->text);
  return fmt::format("{:.16}-{:.16}", layout.text(), copy.text());
}

bool has_shard(const Target* target) {
  return std::ranges::any_of(target->parts(),
                             [](const Part& part) { return part.plan->is_partial(); });
}

}  // namespace

ReadResources ReadResources::for_this_process() {
  constexpr std::uint64_t kMaxStagingBytes = 512 << 20;
  return {Pool(usable_cores() - 1),
          std::make_shared<Staging>(std::min(MemoryGauge().read().total / 16, kMaxStagingBytes))};
}

FileSnapshot::FileSnapshot(std::string name, const Member& main, const Neighbourhood& folder,
                           ReadResources resources, const Poll& poll)
    : name_(std::move(name)),
      resources_(std::move(resources)),
      index_(members_.read_index(main, folder, poll)),
      version_(version_of(index_, files())) {
  // From here on, a fault reads and maps a huge page's worth where the file system can.
  for (const auto& file : files()) file->prefer_huge_pages();
}

Snapshot::State FileSnapshot::state() const {
  using enum MappedFile::Health;
  auto worst = intact;
  for (const auto& file : files()) worst = std::max(worst, file->known_health());
  return worst == intact ? State::current : worst == deleted ? State::outdated : State::broken;
}

void FileSnapshot::check(std::span<const Parts> all_parts, Ask ask) const {
  std::vector<bool> is_checked(files().size());
  for (const Parts parts : all_parts) {
    for (const Part& part : parts) {
      for (const std::uint32_t file : part.plan->files()) {
        if (!is_checked[file]) files()[file]->check(ask);
        is_checked[file] = true;
      }
    }
  }
}

void FileSnapshot::check_read(std::span<Target* const> targets) const {
  std::vector<Parts> all_parts(targets.size());
  std::ranges::transform(targets, all_parts.begin(), &Target::parts);
  check(all_parts, Ask::server);
}

/// If the request is small and stands alone, has the kernel read exactly what it needs.
bool FileSnapshot::start_if_small(const ReadRequest& request) const {
  if (request.run_at) return false;
  std::vector<FileRange> ranges;
  std::uint64_t bytes = 0;
  for (const Target* target : request.targets) {
    for (const Part& part : target->parts()) {
      for_each_input(part, [&](const InputRange& input) {
        bytes += ranges.emplace_back(input.range).extent.size() + page_size();
      });
      if (bytes > kSmallRead) return false;
    }
  }
  for (const auto& [file, extent] : ranges) files()[file]->start_reading(extent);
  return true;
}

/// Where compressed data lies is its decoder's secret. So a file is read ahead whole, if most of it
/// is wanted.
std::vector<std::uint32_t> FileSnapshot::mostly_compressed_files(const ReadRequest& request) const {
  std::map<std::uint32_t, std::uint64_t> wanted;
  for (const Target* target : request.targets) {
    for (const Part& part : target->parts()) {
      if (part.plan->formula() == nullptr && !part.plan->entry->unpacker) continue;
      for_each_input(part, [&](const InputRange& input) {
        if (input.entry->unpacker) wanted[input.range.file] += input.bytes;
      });
    }
  }
  std::vector<std::uint32_t> numbers;
  for (const auto& [file, bytes] : wanted) {
    if (bytes >= files()[file]->bytes().size() / 2) numbers.push_back(file);
  }
  return numbers;
}

/// The targets, from the first whose bytes another read has staged. A rank that starts late so goes
/// along with the others, and reads for itself only what it missed.
std::vector<Target*> FileSnapshot::joining_other_reads(const ReadRequest& request) const {
  std::vector<Target*> targets(request.targets.begin(), request.targets.end());
  if (request.ordered_piece_bytes || targets.size() == 1) return targets;
  const auto is_staged = [&](const Target* target) {
    bool is_found = false;
    for_each_input(target->parts()[0], [&](const InputRange& input) {
      is_found |= resources_.staging->has(*files()[input.range.file], input.range.extent.begin);
    });
    return is_found;
  };
  std::rotate(targets.begin(), std::ranges::find_if(targets, is_staged), targets.end());
  return targets;
}

void FileSnapshot::read(const ReadRequest& request) const {
  if (request.targets.empty()) return;
  Staging& staging = *resources_.staging;
  Supply supply(files(), staging, start_if_small(request));
  const BorrowedPages compressed(files(), mostly_compressed_files(request));
  const std::vector<Target*> targets = joining_other_reads(request);
  ReadRequest joined = request;
  joined.targets = targets;

  const auto ahead = [&]() -> std::vector<FileRange> {
    if (!request.run_at || !supply.has_staged()) return {};
    const std::uint64_t lead = staging.lead(*files()[index_[*request.run_at].file]);
    return forecast_.advance(*request.run_at, targets[0]->parts(), lead);
  };
  ++reads_;
  const AtExit leave([&] {
    // After a shard the other ranks are expected, and after one of a run the next.
    if (--reads_ == 0 && supply.has_staged() && !request.run_at &&
        std::ranges::none_of(targets, has_shard)) {
      staging.forget(files());
    }
  });
  try {
    run_reading(joined, supply, resources_.pool, {[&](auto done) { check_read(done); }, ahead});
  } catch (const Error& error) {
    // A decoder that fails on a changed file has found no damage.
    if (error.code() == ErrorCode::bad_checkpoint) check_read(targets);
    throw;
  }
}

// Left to themselves, workers fault the pages in as their code touches them, and the disk seeks.
void FileSnapshot::page_in(Parts parts, std::optional<std::uint32_t> run_at,
                           const Poll& poll) const {
  std::vector<FileRange> ranges;
  for (const Part& part : parts) {
    for_each_input(part, [&](const InputRange& input) { append_joined(ranges, input.range); });
  }
  const std::vector<FileRange> cold = cold_parts(files(), ranges);
  std::vector<FileRange> ahead;
  if (run_at && (!cold.empty() || forecast_.is_active())) {
    ahead =
        cold_parts(files(), forecast_.advance(*run_at, parts, resources_.staging->read_bytes()));
  }
  bring_in(files(), cold, ahead, poll);
  if (!cold.empty()) check_unchanged(parts);
}

void FileSnapshot::verify(const Poll& poll) const {
  if (index_.contents().checks.empty()) return;
  std::vector<std::uint32_t> all(files().size());
  std::iota(all.begin(), all.end(), 0);
  const BorrowedPages borrowed(files(), all);
  const auto run_checks = [&] {
    for (const auto& check : index_.contents().checks) check(poll);
  };
  members_.checked(run_checks, poll);
}

}  // namespace tensord
