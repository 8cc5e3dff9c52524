#include "store/format/shard_index.h"

#include <simdjson.h>

#include <algorithm>
#include <atomic>
#include <map>
#include <set>
#include <unordered_map>

#include "store/base/fail.h"
#include "store/base/text.h"
#include "store/format/cursor.h"
#include "store/format/json_limits.h"
#include "store/format/region.h"

namespace tensord {
namespace {

namespace json = simdjson::ondemand;

constexpr std::size_t kMaxIndexBytes = 64 << 20;
constexpr std::size_t kMaxShards = 4096;

struct WeightMap {
  std::set<std::string, std::less<>> files;
  /// One of `files` for each tensor. Keras maps groups to lists of files, which are not here.
  std::unordered_map<std::string, std::string_view> tensors;

  std::string_view add_file(std::string_view name) {
    check_limit(name.size(), kMaxNameBytes, "bytes in a file's name");
    const auto known = files.find(name);
    if (known != files.end()) return *known;
    check_limit(files.size() + 1, kMaxShards, "shards");
    return *files.emplace(name).first;
  }
};

WeightMap parse(const Region& file) {
  check_limit(file.size(), kMaxIndexBytes, "bytes of shard index");
  const std::string whole = file.text(0, file.size());
  refuse_crowded_json(whole, {{kMaxMetadataKeys, "keys"}, {kMaxTensors, "tensors"}});
  const simdjson::padded_string text(trim(whole));
  json::parser parser;
  WeightMap map;
  std::set<std::string_view> used;
  try {
    json::document document = parser.iterate(text);
    auto weight_map = document["weight_map"];
    if (weight_map.error() == simdjson::NO_SUCH_FIELD) {
      fail(ErrorCode::bad_checkpoint, "it is JSON with no \"weight_map\", so no shard index");
    }
    json::object fields = weight_map.get_object();
    check_limit(fields.count_fields(), kMaxTensors, "tensors");
    for (json::field field : fields) {
      poll_sometimes();
      const std::string name(field.unescaped_key().value());
      if (field.value().type() == json::json_type::array) {
        for (auto file : field.value().get_array())
          used.insert(map.add_file(std::string_view(file)));
      } else {
        map.tensors[name] = map.add_file(std::string_view(field.value()));
      }
    }
  } catch (const simdjson::simdjson_error& error) {
    const bool is_short = std::ranges::count(whole, '{') > std::ranges::count(whole, '}');
    fail(ErrorCode::bad_checkpoint, "the shard index is malformed ({}){}", error.what(),
         download_hint(is_short));
  }
  // Of a key that is repeated, only the last value counts.
  for (const auto& [name, file] : map.tensors) used.insert(file);
  std::erase_if(map.files, [&](const std::string& file) { return !used.contains(file); });
  return map;
}

}  // namespace

bool is_shard_index(Bytes bytes) {
  const std::string_view head = trim(as_text(bytes).substr(0, 256));
  return head.starts_with('{') && head.find('\0') == std::string_view::npos;
}

// As in transformers and diffusers, the index only says which files to read. They are read in the
// order of their names, and of two tensors with one name the later is the model's.
Contents read_shard_index(const Input& input, Siblings& siblings) {
  WeightMap map = parse(Region(input));
  const std::vector<std::string> files(map.files.begin(), map.files.end());
  std::vector<Contents> shards(files.size());
  std::atomic<std::size_t> tensors = 0;
  siblings.open_each(files, [&](const Input& shard, std::size_t i) {
    shards[i] = read_shard(shard, siblings);
    check_limit(tensors += shards[i].entries.size(), kMaxTensors, "tensors");
  });
  std::unordered_map<std::string, std::size_t> holders;
  for (std::size_t i = 0; i < files.size(); ++i) {
    if (shards[i].format == "hdf5") {
      // An index of HDF5 files names groups or a framework's variables, never the datasets.
      std::erase_if(map.tensors, [&](const auto& listed) { return listed.second == files[i]; });
      continue;
    }
    for (const Entry& entry : shards[i].entries) {
      poll_sometimes();
      holders[entry.name] = i;
    }
    for (const SkippedEntry& skipped : shards[i].skipped) holders[skipped.name] = i;
  }
  Contents all;
  for (std::size_t i = 0; i < files.size(); ++i) {
    std::erase_if(shards[i].entries, [&](const Entry& entry) {
      const auto holder = holders.find(entry.name);
      if (holder == holders.end() || holder->second == i) return false;
      all.skipped.push_back({entry.name, fmt::format("it is an earlier copy of the tensor in {}",
                                                     quote(files[holder->second]))});
      return true;
    });
    all.append(std::move(shards[i]));
  }
  std::erase_if(map.tensors, [&](const auto& listed) { return holders.contains(listed.first); });
  for (const auto& [name, file] : std::map(map.tensors.begin(), map.tensors.end())) {
    all.skipped.push_back(
        {name, fmt::format("the index puts it in {}, but no shard has it", quote(file))});
  }
  return all;
}

}  // namespace tensord
