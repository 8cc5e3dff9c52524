#include "store/format/shard_index.h"

#include <simdjson.h>

#include <algorithm>
#include <set>
#include <unordered_map>

#include "store/tensor/fail.h"
#include "store/tensor/text.h"

namespace tensord {
namespace {

namespace json = simdjson::ondemand;

constexpr std::size_t kMaxIndexBytes = 100'000'000;

/// The file that the index names for each tensor.
using WeightMap = std::unordered_map<std::string, std::string>;

WeightMap parse(Bytes bytes) {
  if (bytes.size() > kMaxIndexBytes) {
    fail(ErrorCode::limit, "a shard index can have {} bytes", with_commas(kMaxIndexBytes));
  }
  const simdjson::padded_string text(trim(as_text(bytes)));
  json::parser parser;
  WeightMap map;
  try {
    json::document document = parser.iterate(text);
    auto weight_map = document["weight_map"];
    if (weight_map.error() == simdjson::NO_SUCH_FIELD) {
      fail(ErrorCode::bad_checkpoint, "it is JSON with no \"weight_map\", so no shard index");
    }
    for (json::field field : weight_map.get_object()) {
      const std::string name(field.unescaped_key().value());
      map[name] = std::string_view(field.value());
      if (map.size() > kMaxTensors) {
        fail(ErrorCode::limit, "it has more than {} tensors, the limit", with_commas(kMaxTensors));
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
  const WeightMap map = parse(input.bytes);
  WeightMap missing = map;
  std::set<std::string> files;
  for (const auto& [name, file] : map) files.insert(file);

  Contents all;
  for (const std::string& file : files) {
    Contents shard = read_shard(siblings.open(file), siblings);
    // As in transformers, a tensor that the index leaves out is served all the same.
    const auto belongs = [&](const std::string& name) {
      const auto listed = map.find(name);
      if (listed != map.end() && listed->second != file) return false;
      missing.erase(name);
      return true;
    };
    for (Entry& entry : shard.entries) {
      if (belongs(entry.name)) {
        all.entries.push_back(std::move(entry));
      } else {
        all.skipped.push_back({entry.name, fmt::format("the copy in {}; the index names {}",
                                                       quote(file), quote(map.at(entry.name)))});
      }
    }
    for (SkippedEntry& skipped : shard.skipped) {
      belongs(skipped.name);
      all.skipped.push_back(std::move(skipped));
    }
    all.metadata.merge(shard.metadata);
    std::ranges::move(shard.checks, std::back_inserter(all.checks));
  }
  if (!missing.empty()) {
    const auto& [name, file] = *std::ranges::min_element(missing);
    fail(ErrorCode::bad_checkpoint, "the index puts {} in {}, which has no such tensor",
         quote(name), quote(file));
  }
  return all;
}

}  // namespace tensord
