#include "store/format/pytorch/pytorch.h"

#include <map>

#include "store/base/fail.h"
#include "store/base/text.h"
#include "store/format/pytorch/walk.h"
#include "store/format/trailing.h"
#include "store/format/zip.h"

namespace tensord {
namespace {

using pickle::Pickle;
using pickle::StorageId;
using pickle::Value;

/// The members of `folder`. Each is opened once, so that its views share a decompressor.
pickle::Storages storages_in(const Zip& zip, const std::string& folder, bool big_endian) {
  pickle::Storages storages{.find = {}, .big_endian = big_endian};
  storages.find = [&zip, folder,
                   deflated = std::map<const ZipMember*, Region>()](std::string_view key) mutable {
    const std::string name = folder + std::string(key.substr(0, kMaxNameBytes));
    const ZipMember* member = zip.find(name);
    if (member == nullptr) {
      fail(ErrorCode::bad_checkpoint, "the archive lacks its storage, {}", quote(name));
    }
    Region data = member->open();
    return data.is_decoded() ? deflated.try_emplace(member, data).first->second : data;
  };
  for (const ZipMember& member : zip.members()) {
    const std::string_view name = member.name;
    // The macOS Finder leaves hidden files in a folder that is zipped again.
    if (name.starts_with(folder) && name[folder.size()] != '.') {
      storages.keys.push_back(name.substr(folder.size()));
    }
  }
  return storages;
}

/// Finds the storages that follow the pickles, each a count and then its elements, and moves `data`
/// past them.
std::map<std::string, Region, std::less<>> locate_storages(const Pickle& object, Value keys,
                                                           Region& data) {
  check_limit(keys.items().size(), kMaxZipMembers, "storages");
  const auto key_of = [](std::string_view key) {
    check_limit(key.size(), 64, "bytes in a storage's key");
    return std::string(key);
  };
  std::map<std::string, StorageId> ids;
  for (const Value& id : object.persistent_ids()) {
    if (const auto storage = StorageId::parse(id)) ids.emplace(key_of(storage->key), *storage);
    check_limit(ids.size(), kMaxZipMembers, "storages");
  }
  std::map<std::string, Region, std::less<>> storages;
  std::uint64_t position = 0;
  for (const Value& key : keys.items()) {
    const auto id = ids.find(key_of(key.text()));
    std::int64_t count = 0;
    data.copy(position, std::as_writable_bytes(std::span(&count, 1)));
    if (id == ids.end() || id->second.count != count) {
      fail(ErrorCode::bad_checkpoint, "the storage {} is not as the pickle describes it",
           quote(key.text()));
    }
    const std::uint64_t bytes = element_count(Shape{count}) * id->second.element_bytes();
    storages[id->first] = data.part(position + sizeof(count), bytes);
    position += sizeof(count) + bytes;
  }
  data = data.from(position);
  return storages;
}

}  // namespace

bool is_big_endian(const Zip& zip, const std::string& root) {
  const ZipMember* member = zip.find(root + "byteorder");
  if (member == nullptr) return false;
  const std::string order = member->open().text(0, std::min<std::uint64_t>(member->size, 16));
  if (order != "little" && order != "big") {
    fail(ErrorCode::bad_checkpoint, "its byte order is {}, not little or big", quote(order));
  }
  return order == "big";
}

Contents read_pytorch_zip(const Zip& zip, const std::string& root) {
  Contents contents;
  contents.format = "pytorch";
  pickle::Budget budget;
  const bool big_endian = is_big_endian(zip, root);
  const Pickle data(zip.find(root + "data.pkl")->open(), budget);
  list_tensors(data, {{"", data.root()}}, storages_in(zip, root + "data/", big_endian), budget,
               contents);

  if (const ZipMember* member = zip.find(root + "constants.pkl")) {
    contents.format = "torchscript";
    const Pickle constants(member->open(), budget);
    check_limit(constants.root().items().size(), kMaxTensors, "constants");
    std::vector<pickle::Named> values;
    for (const Value& value : constants.root().items()) {
      values.push_back({fmt::format("CONSTANTS.c{}", values.size()), value});
    }
    list_tensors(constants, values, storages_in(zip, root + "constants/", big_endian), budget,
                 contents);
  }
  return contents;
}

Contents read_saved(const Region& saved) {
  const Zip zip(saved);
  const std::string first = zip.members().empty() ? "" : zip.members()[0].name;
  const std::string root = first.substr(0, first.find('/') + 1);
  if (zip.find(root + "data.pkl") == nullptr) {
    fail(ErrorCode::bad_checkpoint, "its data was not written by torch.save");
  }
  return read_pytorch_zip(zip, root);
}

bool is_legacy_pytorch(Bytes bytes) {
  // The first pickle is one number, which protocol 1 writes in decimal.
  const std::string_view head = as_text(bytes).substr(0, 32);
  return head.starts_with("L119547037146038801333356L") ||
         (head.starts_with('\x80') &&
          head.find("\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19") != std::string_view::npos);
}

Contents read_legacy_pytorch(const Input& input, Siblings& /*siblings*/) {
  constexpr std::int64_t kVersion = 1001;
  pickle::Budget budget;
  Region rest(input);
  const auto next = [&] {
    auto one = std::make_unique<const Pickle>(rest, budget);
    rest = rest.from(one->length());
    return one;
  };
  next();  // The magic number.
  if (const std::int64_t version = next()->root().integer(); version != kVersion) {
    fail(ErrorCode::unsupported, "it is version {} of PyTorch's stream, not {}", version, kVersion);
  }
  next();  // The writer's byte order, which does not matter: the storages are little-endian.
  const auto object = next();
  const auto keys = next();
  const auto storages = locate_storages(*object, keys->root(), rest);
  const auto find = [&](std::string_view key) {
    const auto found = storages.find(key);
    if (found == storages.end()) {
      fail(ErrorCode::bad_checkpoint, "the file lacks its storage, {}", quote(key));
    }
    return found->second;
  };
  Contents contents;
  pickle::Storages all{find};
  for (const auto& [key, data] : storages) all.keys.push_back(key);
  list_tensors(*object, {{"", object->root()}}, all, budget, contents);
  skip_trailing(rest, contents);
  return contents;
}

}  // namespace tensord
