#include "store/format/archive.h"

#include <algorithm>

#include "store/format/hdf5/hdf5.h"
#include "store/format/numpy.h"
#include "store/format/pytorch/pytorch.h"
#include "store/format/zip.h"
#include "store/tensor/fail.h"
#include "store/tensor/text.h"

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

Contents read_members(const Zip& zip) {
  if (const ZipMember* pickle = find_near_top(zip, "data.pkl")) {
    return read_pytorch_zip(zip, pickle->name.substr(0, pickle->name.find('/') + 1));
  }
  if (const ZipMember* weights = find_near_top(zip, "model.weights.h5")) {
    return as_keras(read_hdf5_member(*weights), zip);
  }
  if (const ZipMember* weights = find_near_top(zip, "model.weights.npz")) {
    Contents layers = read_npz(Zip(weights->open()));
    for (Entry& entry : layers.entries) std::ranges::replace(entry.name, '/', '.');
    return as_keras(std::move(layers), zip);
  }
  const auto is_array = [](const ZipMember& member) { return member.name.ends_with(".npy"); };
  if (zip.members().empty() || std::ranges::any_of(zip.members(), is_array)) return read_npz(zip);
  fail(ErrorCode::bad_checkpoint,
       "it is a zip archive, but not one of torch.save, Keras or NumPy: it starts with {}. If it "
       "holds a checkpoint, unzip it.",
       quote(zip.members().front().name));
}

}  // namespace

bool is_archive(Bytes bytes) {
  // An empty archive has only its end record.
  return as_text(bytes).starts_with("PK\3\4") || as_text(bytes).starts_with("PK\5\6");
}

Contents read_archive(const Input& input, Siblings& /*siblings*/) {
  const Zip zip{Region(input)};
  Contents contents = read_members(zip);
  contents.checks.push_back(zip.crc_check());
  return contents;
}

}  // namespace tensord
