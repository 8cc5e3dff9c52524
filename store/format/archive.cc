#include "store/format/archive.h"

#include <algorithm>

#include "store/base/fail.h"
#include "store/base/text.h"
#include "store/format/file_name.h"
#include "store/format/hdf5/hdf5.h"
#include "store/format/numpy.h"
#include "store/format/pytorch/exported.h"
#include "store/format/pytorch/pytorch.h"
#include "store/format/trailing.h"
#include "store/format/zip.h"

namespace tensord {
namespace {

/// The member called `name` at the top of the archive, or in a folder there.
const ZipMember* find_near_top(const Zip& zip, std::string_view name) {
  if (const ZipMember* member = zip.find(name)) return member;
  const auto found = std::ranges::find_if(zip.members(), [&](const ZipMember& member) {
    return std::string_view(member.name).substr(member.name.find('/') + 1) == name;
  });
  return found == zip.members().end() ? nullptr : &*found;
}

Contents as_keras(Contents contents, const Zip& zip) {
  constexpr std::uint64_t kMaxJsonBytes = 1 << 20;
  for (const char* name : {"config.json", "metadata.json"}) {
    const ZipMember* member = find_near_top(zip, name);
    if (member != nullptr && member->size <= kMaxJsonBytes) {
      contents.metadata[name] = member->open().text(0, member->size);
    }
  }
  contents.format = "keras";
  return contents;
}

bool may_be_checkpoint(const ZipMember& member) {
  // The macOS Finder adds a file of attributes for each file that it zips.
  return !member.name.starts_with("__MACOSX/") &&
         (has_checkpoint_extension(member.name) || member.name.ends_with("/data.pkl"));
}

/// Adds to what was read from `main` the other checkpoints in the archive, as skipped.
Contents with_others(Contents contents, const Zip& zip, const ZipMember& main) {
  for (const ZipMember& member : zip.members()) {
    if (member.name != main.name && may_be_checkpoint(member)) {
      contents.skipped.push_back(
          {member.name, "it is another checkpoint in the archive. Unzip it."});
    }
  }
  return contents;
}

std::string folder_of(const ZipMember& member) {
  return member.name.substr(0, member.name.find('/') + 1);
}

Contents read_members(const Zip& zip) {
  for (const char* mark : {"archive_format", "serialized_exported_program.json"}) {
    if (const ZipMember* found = find_near_top(zip, mark))
      return read_exported(zip, folder_of(*found));
  }
  if (find_near_top(zip, ".data/extern_modules") != nullptr) {
    fail(ErrorCode::bad_checkpoint,
         "it is an archive of torch.package, which is not served. To get a checkpoint, load the "
         "model with torch.package.PackageImporter and pass its state_dict() to torch.save.");
  }
  if (const ZipMember* pickle = find_near_top(zip, "data.pkl")) {
    return with_others(read_pytorch_zip(zip, folder_of(*pickle)), zip, *pickle);
  }
  if (const ZipMember* weights = find_near_top(zip, "model.weights.h5")) {
    return with_others(as_keras(read_hdf5_member(*weights), zip), zip, *weights);
  }
  if (const ZipMember* weights = find_near_top(zip, "model.weights.npz")) {
    Contents layers = read_npz(Zip(weights->open()));
    for (Entry& entry : layers.entries) std::ranges::replace(entry.name, '/', '.');
    return with_others(as_keras(std::move(layers), zip), zip, *weights);
  }
  const auto is_array = [](const ZipMember& member) { return member.name.ends_with(".npy"); };
  if (zip.members().empty() || std::ranges::any_of(zip.members(), is_array)) return read_npz(zip);
  const auto inner = std::ranges::find_if(zip.members(), may_be_checkpoint);
  fail(ErrorCode::bad_checkpoint,
       "it is a zip archive, but not one of torch.save, Keras or NumPy: {}",
       inner == zip.members().end() ? "it starts with " + quote(zip.members().front().name)
                                    : fmt::format("it holds {}, so unzip it", quote(inner->name)));
}

}  // namespace

bool is_archive(Bytes bytes) {
  // An empty archive has only its end record.
  return as_text(bytes).starts_with("PK\3\4") || as_text(bytes).starts_with("PK\5\6");
}

Contents read_archive(const Input& input, Siblings& /*siblings*/) {
  const Zip zip{Region(input)};
  Contents contents = read_members(zip);
  skip_trailing(zip.trailing(), contents);
  contents.checks.push_back(zip.crc_check());
  return contents;
}

}  // namespace tensord
