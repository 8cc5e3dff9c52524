#include "store/format/shard_index.h"

#include <simdjson.h>

#include <algorithm>
#include <set>
#include <unordered_map>

#include "store/format/cursor.h"
#include "store/format/json_limits.h"
#include "store/format/region.h"
#include "store/tensor/fail.h"
#include "store/tensor/text.h"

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
  try {
    json::document document = parser.iterate(text);
    auto weight_map = document["weight_map"];
    if (weight_map.error() == simdjson::NO_SUCH_FIELD) {
      fail(ErrorCode::bad_checkpoint, "it is JSON with no \"weight_map\", so no shard index");
    }
    json::object fields = weight_map.get_object();
    check_limit(fields.count_fields(), kMaxTensors, "tensors");
    for (json::field field : fields) {
      const std::string name(field.unescaped_key().value());
      if (field.value().type() == json::json_type::array) {
        for (auto file : field.value().get_array()) map.add_file(std::string_view(file));
      } else {
        map.tensors[name] = map.add_file(std::string_view(field.value()));
      }
    }
  } catch (const simdjson::simdjson_error& error) {
    fail(ErrorCode::bad_checkpoint, "the shard index is malformed or incomplete: {}", error.what());
  }
  return map;
}

}  // namespace

bool is_shard_index(Bytes bytes) {
  const std::string_view head = trim(as_text(bytes).substr(0, 256));
  return head.starts_with('{') && head.find('\0') == std::string_view::npos;
}

Contents read_shard_index(const Input& input, Siblings& siblings) {
  const WeightMap map = parse(Region(input));
  auto missing = map.tensors;
  Contents all;
  for (const std::string& file : map.files) {
    Contents shard = read_shard(siblings.open(file), siblings);
    // An index of HDF5 files names groups or a framework's variables, never the datasets.
    if (shard.format == "hdf5") {
      std::erase_if(missing, [&](const auto& listed) { return listed.second == file; });
    }
    // As in transformers, a tensor that the index leaves out is served all the same.
    const auto belongs = [&](const std::string& name) {
      const auto listed = map.tensors.find(name);
      if (listed != map.tensors.end() && listed->second != file) return false;
      missing.erase(name);
      return true;
    };
    for (const SkippedEntry& skipped : shard.skipped) belongs(skipped.name);
    std::erase_if(shard.entries, [&](const Entry& entry) {
      if (belongs(entry.name)) return false;
      shard.skipped.push_back(
          {entry.name, fmt::format("the copy in {}; the index names {}", quote(file),
                                   quote(map.tensors.at(entry.name)))});
      return true;
    });
    all.append(std::move(shard));
  }
  if (!missing.empty()) {
    const auto& [name, file] = *std::ranges::min_element(missing);
    fail(ErrorCode::bad_checkpoint, "the index puts {} in {}, which has no such tensor",
         quote(name), quote(file));
  }
  return all;
}

}  // namespace tensord
