#include "store/format/pytorch/distributed.h"

#include <atomic>
#include <map>

#include "store/base/fail.h"
#include "store/base/text.h"
#include "store/format/pytorch/assembly.h"
#include "store/format/pytorch/pytorch.h"
#include "store/format/pytorch/rebuild.h"
#include "store/format/zip.h"

namespace tensord {
namespace {

using pickle::Value;

/// A piece of a tensor, or a whole value of another kind, as one rank has saved it.
struct Item {
  Value key;
  Value place;
  /// What was read there, or else why nothing was.
  std::vector<Entry> entries{};
  std::vector<SkippedEntry> skipped{};
};

Value attribute(Value instance, std::string_view name) {
  return instance.object() != nullptr ? instance.object()->state.find(name) : Value();
}

std::span<const Value> pairs_of(Value metadata, std::string_view name) {
  const pickle::Object* dict = attribute(metadata, name).object();
  if (dict == nullptr) fail(ErrorCode::bad_checkpoint, "the metadata has no {}", name);
  check_limit(dict->pairs.size() / 2, kMaxTensors, "pieces of tensors");
  return dict->pairs;
}

std::string name_of(Value text) {
  check_limit(text.text().size(), kMaxNameBytes, "bytes in a name");
  return std::string(text.text());
}

/// Reads the items that lie in one rank's file, and returns a check of their checksums.
std::function<void(const Poll&)> read_items(const Region& file, std::span<Item* const> items,
                                            std::atomic<std::size_t>& tensors) {
  // Items that overlap could have the same bytes parsed without end.
  Allowance unread(file.size(), "bytes in its pieces, which is all of the file");
  std::vector<Region> archives;
  for (Item* item : items) {
    const Region saved = file.from(attribute(item->place, "offset").integer());
    const auto length = static_cast<std::uint64_t>(attribute(item->place, "length").integer());
    const Region archive = saved.part(0, length);
    unread.spend(length);
    Contents contents;
    skip_on_failure(contents, std::string(kBareTensorName), [&] {
      if (const Value transform = attribute(item->place, "transform_descriptors")[0];
          transform.is_text()) {
        fail(ErrorCode::unsupported, "it was saved through {}", quote(name_of(transform)));
      }
      contents = read_saved(archive);
      archives.push_back(archive);
    });
    check_limit(tensors += contents.entries.size() + contents.skipped.size(), kMaxTensors,
                "pieces of tensors");
    item->entries = {contents.entries.begin(), contents.entries.end()};
    item->skipped = std::move(contents.skipped);
  }
  return [archives = std::move(archives)](const Poll& poll) {
    for (const Region& archive : archives) Zip(archive).crc_check()(poll);
  };
}

void read_files(std::vector<Item>& items, Siblings& siblings, Contents& all) {
  std::map<std::string, std::vector<Item*>> by_file;
  for (Item& item : items) {
    poll_sometimes();
    by_file[name_of(attribute(item.place, "relative_path"))].push_back(&item);
  }
  Names files;
  for (const auto& [name, its] : by_file) files.push_back(name);
  all.checks.resize(files.size());
  std::atomic<std::size_t> tensors = 0;
  siblings.open_each(files, [&](const Input& input, std::size_t i) {
    try {
      all.checks[i] = read_items(Region(input), by_file.at(files[i]), tensors);
    } catch (const Error& error) {
      fail(error.code(), "{}: {}", printable(files[i]), error.what());
    }
  });
}

Entry tensor_of(const std::string& name, Value described, const std::vector<Item*>& items) {
  std::vector<Chunk> chunks;
  for (Item* item : items) {
    if (item->entries.size() != 1) {
      fail(ErrorCode::unsupported, "{}",
           item->skipped.empty() ? "a piece of it is not one tensor" : item->skipped[0].reason);
    }
    chunks.push_back(
        {std::move(item->entries[0]), pickle::integers(attribute(item->key, "offset"))});
  }
  Entry entry = assemble(pickle::integers(attribute(described, "size")), std::move(chunks));
  entry.name = name;
  return entry;
}

}  // namespace

bool is_distributed(Bytes bytes) {
  const std::string_view head = as_text(bytes).substr(0, 96);
  return head.starts_with('\x80') && head.find("torch.distributed.") != std::string_view::npos &&
         head.find("checkpoint.metadata") != std::string_view::npos;
}

Contents read_distributed(const Input& input, Siblings& siblings) {
  // Each piece takes several objects here, and a large cluster saves very many.
  pickle::Budget budget{.opcodes{100'000'000, "pickle opcodes"},
                        .memory{std::uint64_t{2} << 30, "bytes of pickled objects"}};
  const pickle::Pickle metadata(Region(input), budget);
  const std::span<const Value> described = pairs_of(metadata.root(), "state_dict_metadata");
  const std::span<const Value> stored = pairs_of(metadata.root(), "storage_data");
  std::vector<Item> items;
  for (std::size_t i = 0; i < stored.size(); i += 2) items.push_back({stored[i], stored[i + 1]});
  Contents all;
  read_files(items, siblings, all);

  std::map<std::string, std::vector<Item*>> by_name;
  for (Item& item : items) {
    poll_sometimes();
    by_name[name_of(attribute(item.key, "fqn"))].push_back(&item);
  }
  for (std::size_t i = 0; i < described.size(); i += 2) {
    const std::string name = name_of(described[i]);
    budget.listing.spend(name.size());
    const std::vector<Item*> own = std::exchange(by_name[name], {});
    if (attribute(described[i + 1], "size").kind() != Value::Kind::none) {
      skip_on_failure(all, name,
                      [&] { all.entries.push_back(tensor_of(name, described[i + 1], own)); });
    } else if (!own.empty()) {
      // Any other value is saved whole, and may have tensors inside it.
      Contents inner;
      inner.entries = std::move(own[0]->entries);
      inner.skipped = std::move(own[0]->skipped);
      inner.nest_in(name);
      all.append(std::move(inner));
    }
  }
  return all;
}

}  // namespace tensord
