#include "store/format/quantised/settings.h"

#include <fmt/core.h>
#include <simdjson.h>

#include <algorithm>

#include "store/base/text.h"

namespace tensord {
namespace {

using Element = simdjson::simdjson_result<simdjson::dom::element>;

constexpr std::size_t kMaxSizes = 64;

/// Only this part is parsed, because Python writes Infinity and NaN elsewhere, and JSON has
/// neither.
std::string find_settings(std::string_view config) {
  const simdjson::padded_string text(trim(config));
  simdjson::ondemand::parser parser;
  simdjson::ondemand::document document = parser.iterate(text);
  for (const char* pointer : {"/quantization_config", "/text_config/quantization_config"}) {
    auto found = document.at_pointer(pointer);
    if (found.error() == simdjson::NO_SUCH_FIELD) continue;
    if (const std::string_view json = simdjson::to_json_string(found); json.starts_with('{')) {
      return std::string(json);
    }
  }
  return {};
}

std::string word(const Element& value) {
  return value.is_string() ? lower_case(std::string_view(value)) : "";
}

bool is_one_of(std::string_view word, std::initializer_list<std::string_view> words) {
  return std::ranges::find(words, word) != words.end();
}

void add_size(std::vector<std::int64_t>& sizes, const Element& value) {
  std::int64_t size = 0;
  if (value.get(size) == simdjson::SUCCESS && size > 0 && sizes.size() < kMaxSizes &&
      std::ranges::find(sizes, size) == sizes.end()) {
    sizes.push_back(size);
  }
}

/// The functions that return text say what is not decoded, or nothing.
class Reader {
 public:
  explicit Reader(QuantisationSettings& settings) : settings_(settings) {}

  std::string read(const Element& all) {
    const std::string& method = settings_.method = word(all["quant_method"]);
    if (method == "compressed-tensors") return read_compressed_tensors(all);
    if (method == "gptq" || method == "awq") return read_grouped(all);
    add_block(all["weight_block_size"]);
    // Older models of bitsandbytes name no method.
    if (method.empty() && all["load_in_4bit"].is_bool()) settings_.method = "bitsandbytes";
    return is_one_of(method, {"fp8", "fbgemm_fp8", "mxfp4", "bitsandbytes"}) ? "" : quote(method);
  }

 private:
  void add_block(const Element& pair) {
    add_size(settings_.block_rows, pair.at(0));
    add_size(settings_.block_columns, pair.at(1));
  }

  std::string read_grouped(const Element& all) {
    add_size(settings_.bits, all["bits"]);
    add_size(settings_.block_rows, all["group_size"]);
    const bool is_gptq = settings_.has_lowered_zeros = settings_.method == "gptq";
    for (const char* key : {"checkpoint_format", "format", "version"}) {
      const std::string format = word(all[key]);
      if (format.empty() || (is_gptq && key == std::string_view("version"))) continue;
      if (is_gptq ? !is_one_of(format, {"gptq", "gptq_v2"}) : format != "gemm") {
        return fmt::format("{} in the format {}", settings_.method, quote(format));
      }
      if (format == "gptq_v2") settings_.has_lowered_zeros = false;
    }
    return {};
  }

  std::string read_compressed_tensors(const Element& all) {
    std::vector<std::string> formats{word(all["format"]), word(all["sparsity_config"]["format"])};
    if (simdjson::dom::object groups; all["config_groups"].get(groups) == simdjson::SUCCESS) {
      for (const auto& group : groups) {
        const Element weights = group.value["weights"];
        formats.push_back(word(group.value["format"]));
        add_size(settings_.bits, weights["num_bits"]);
        add_size(settings_.block_columns, weights["group_size"]);
        add_block(weights["block_structure"]);
      }
    }
    for (const std::string& format : formats) {
      if (!is_one_of(format, {"", "dense", "mixed-precision", "int-quantized", "float-quantized",
                              "naive-quantized", "pack-quantized", "nvfp4-pack-quantized",
                              "mxfp4-pack-quantized", "mxfp8-quantized"})) {
        return "compressed-tensors in the format " + quote(format);
      }
    }
    // The stored weights are then rotated, and make sense only with the rotations of their inputs.
    const bool is_rotated = all["transform_config"]["config_groups"].is_object();
    return is_rotated ? "compressed-tensors with transforms" : "";
  }

  QuantisationSettings& settings_;
};

}  // namespace

QuantisationSettings::QuantisationSettings(std::string_view config) {
  if (config.find("\"quantization_config\"") == config.npos) return;
  try {
    const std::string found = find_settings(config);
    if (found.empty()) return;
    simdjson::dom::parser parser;
    const Element all = parser.parse(found);
    text = simdjson::minify(all);
    if (const std::string scheme = Reader(*this).read(all); !scheme.empty()) {
      obstacle = fmt::format("it is quantised with {}, which tensord does not decode", scheme);
    }
  } catch (const simdjson::simdjson_error& error) {
    text = obstacle =
        fmt::format("config.json, which has its scheme, is malformed ({})", error.what());
  }
}

}  // namespace tensord
